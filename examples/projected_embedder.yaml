# A custom embedder. From the root of the repository:
#
#   roundhouse write-checkpoint examples.projected_embedder:build --args '{"dim": 128}' \
#       --prefix head --int8 --out build/head.pt
#   roundhouse serve examples/projected_embedder.yaml
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: roundhouse
    import_path: app.main:build
    args:
      models:
        projected:
          kind: embedder
          source: sentence-transformers/all-MiniLM-L6-v2 # only its tokenizer
          factory: examples.projected_embedder:build
          factory_args: {dim: 128}
          checkpoint: ./build/head.pt
          checkpoint_prefix: head
          max_length: 256
