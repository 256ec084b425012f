"""The generator's engine: scheduling, the KV cache, running the model and sampling."""
