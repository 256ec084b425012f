# A server for the rollouts of examples/grpo.py. See docs/clients.md.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: roundhouse
    import_path: app.main:build
    args:
      models:
        base:
          kind: generator
          source: HuggingFaceTB/SmolLM2-135M-Instruct
          adapter_roots: [./build] # must exist, and holds the trainer's output_dir
          logprobs_mode: processed_logprobs
          max_running_choices: 64
          max_queue_wait_s: 0
    deployments:
      - name: base
        max_queued_requests: 1024 # AsyncGRPOTrainer sends up to 512 at once, and stops at a 429
