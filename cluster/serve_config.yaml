# What ray-up.yaml serves: the default models, for two workers of eight cores that share /shared.
http_options: {host: 0.0.0.0, port: 8000}

applications:
  - name: roundhouse
    import_path: app.main:build
    args:
      state_dir: /shared/state
      models:
        chat:
          kind: generator
          source: HuggingFaceTB/SmolLM2-360M-Instruct
          adapters: {sql: ./demos/sql, json: ./demos/json}
          adapter_dir: /shared/adapters
          disk_cache: {path: /shared/kv, max_gb: 20}
        embed: {kind: embedder, source: sentence-transformers/all-MiniLM-L6-v2}
        auto:
          kind: router
          source: sentence-transformers/all-MiniLM-L6-v2
          examples: ./demos/routes.csv
          routes: {database: sql, extraction: json}
          default: chat
          min_confidence: 0.7
    deployments:
      - name: chat
        num_replicas: 2
        max_replicas_per_node: 1
        ray_actor_options: {num_cpus: 4}
      - name: embed
        ray_actor_options: {num_cpus: 2}
        autoscaling_config: {min_replicas: 1, max_replicas: 3, target_ongoing_requests: 16}
      - name: auto
        ray_actor_options: {num_cpus: 2}
      - name: ingress
        num_replicas: 2
        max_replicas_per_node: 1
