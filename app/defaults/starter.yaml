# A config for Roundhouse, and an ordinary Ray Serve config file. Uncomment what you need.
# `roundhouse check` validates it, `roundhouse pull` prepares it for offline use, `roundhouse serve` runs it.
# Relative paths start from the folder that the server runs in.

# On 0.0.0.0, other machines can reach it. It then needs ROUNDHOUSE_API_KEY.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: roundhouse
    import_path: app.main:build

    # What each model is. Every name here, an adapter's too, is a `model` to clients.
    args:
      # state_dir: ./state # for pushed versions, keys and usage; by default, this file has a folder for them
      models:
        chat:
          kind: generator
          source: HuggingFaceTB/SmolLM2-360M-Instruct # a hub id, a folder or a GGUF file
          # adapters: # PEFT LoRA adapters for this model, each a folder or a hub id
          #   sql: ./adapters/sql
          # adapter_dir: ./more-adapters # every subfolder is an adapter, also one added later
          # context_length: 4096 # tokens of prompt and answer together
          # kv_cache_gb: 1 # memory for all running requests; by default it fits the context and the machine
          # quantization: int8 # or int4: smaller and faster weights, at a cost in accuracy

        embed:
          kind: embedder
          source: sentence-transformers/all-MiniLM-L6-v2
          # quantization: int8 # faster on a CPU, with nearly the same vectors

        # auto: # reads each request and chooses who answers it
        #   kind: router
        #   source: sentence-transformers/all-MiniLM-L6-v2
        #   examples: ./routes.csv # with the columns text and label
        #   routes: {database: sql} # from a label to a model or an adapter
        #   default: chat # for any other label, or too little confidence

    # What each model gets, in Ray's own keys. A model that is not listed gets working defaults.
    deployments:
      - name: chat
        # max_ongoing_requests: 16 # generated together by one replica; 256 on a GPU
        # max_queued_requests: 64 # waiting, and one more gets 429; 1024 on a GPU
        ray_actor_options:
          num_cpus: 0.5 # reserved for placement; up to 1, the model still uses every core
          # num_gpus: 1 # without this, it does not use a GPU
        # autoscaling_config: {min_replicas: 1, max_replicas: 2, target_ongoing_requests: 12}
