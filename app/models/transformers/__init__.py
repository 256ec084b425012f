"""The fallback for architectures with no native decoder: a transformers model that runs on our kernels."""
