# An ordinary Ray Serve config file. It fits two cores. docs/configuration.md has every key.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: roundhouse
    import_path: app.main:build

    # What each model is. Every name here, an adapter's too, is a `model` to clients.
    args:
      models:
        chat:
          kind: generator
          source: HuggingFaceTB/SmolLM2-360M-Instruct
          adapters: # two small demos
            sql: ./demos/sql
            json: ./demos/json
          steering: # a request's `steering: {verbosity: -1}` shortens its answer
            verbosity: ./demos/verbosity.gguf
        embed:
          kind: embedder
          source: sentence-transformers/all-MiniLM-L6-v2
        auto:
          kind: router
          source: sentence-transformers/all-MiniLM-L6-v2
          examples: ./demos/routes.csv
          routes: {database: sql, extraction: json}
          default: chat
          min_confidence: 0.7

    # What each model gets, in Ray's own keys.
    deployments:
      - name: chat
        # max_ongoing_requests: 16 # generated together by one replica; 256 on a GPU
        # max_queued_requests: 64 # waiting; one more gets 429
        ray_actor_options: {num_cpus: 1}
        autoscaling_config: {min_replicas: 1, max_replicas: 1, target_ongoing_requests: 12}
      - name: embed
        max_ongoing_requests: 64
        max_queued_requests: 256
        ray_actor_options: {num_cpus: 0.25}
      - name: auto
        max_ongoing_requests: 16
        max_queued_requests: 256
        ray_actor_options: {num_cpus: 0.25}
