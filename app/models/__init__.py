"""Decoder-only language models, written in terms of the kernels. `registry` is the entry point."""
