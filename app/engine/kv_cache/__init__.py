"""The paged KV cache: its manager, the block pool with the prefix cache, and the disk cache."""
