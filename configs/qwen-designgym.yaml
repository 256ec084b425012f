# Qwen2.5-0.5B-Instruct with three adapters from the hub. Tested only with a small random Qwen2 in their place.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: roundhouse
    import_path: app.main:build
    args:
      models:
        base:
          kind: generator
          source: Qwen/Qwen2.5-0.5B-Instruct
          adapters:
            sft: yashvyasop/designgym2-sft-qwen05-lora
            grpo: yashvyasop/designgym2-grpo-qwen05-lora
            smoke: yashvyasop/designgym2-grpo-qwen05-lora-smoke
    deployments:
      - name: base
        ray_actor_options: {num_cpus: 1}
