"""The fallback for other architectures: a transformers model that runs on our kernels."""
