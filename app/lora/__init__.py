"""LoRA adapters: their config, their loading, and the cache of loaded ones."""
