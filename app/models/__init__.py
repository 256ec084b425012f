"""The decoder architectures, written in terms of the kernels."""
