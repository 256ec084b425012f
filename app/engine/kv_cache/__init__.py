"""The paged KV cache: its blocks, the prefix cache in memory and on disk, and its size."""
