"""How large the KV pool is, and how long a context that allows."""

from app.config import GeneratorConfig
from app.errors import LoadError

DEFAULT_GB = 1.0  # where the memory is not the replica's own
WORKSPACE_SHARE, LEAST_WORKSPACE_GB = 0.1, 0.5  # of a card's spare memory, for activations and graphs


def kv_cache_gb(config: GeneratorConfig, spare_bytes: int | None, cards: int = 1) -> float:
    if spare_bytes is None:
        return config.kv_cache_gb or DEFAULT_GB
    spare, least = spare_bytes / 2**30, cards * LEAST_WORKSPACE_GB
    workspace = max(least, WORKSPACE_SHARE * spare)
    wanted = config.kv_cache_gb or spare - workspace - config.adapter_cache_gb
    if not 0 < wanted <= spare - least - config.adapter_cache_gb:
        asked = f"`kv_cache_gb: {config.kv_cache_gb}`" if config.kv_cache_gb else "a KV cache"
        raise LoadError(
            f"The weights leave {spare:.1f} GB of this replica's share of its GPU: too little for {asked}, "
            f"`adapter_cache_gb: {config.adapter_cache_gb}` and activations. Lower those or raise `num_gpus`."
        )
    return wanted


def fitting_context(config: GeneratorConfig, longest: int, gb: float, capacity: int) -> tuple[int, list[str]]:
    """And any warning. No request may be larger than the pool, or it would be preempted for ever."""
    length = config.context_length or min(longest, capacity)
    too_small = f"`kv_cache_gb: {gb:.3g}` holds {capacity} tokens of this model"
    if length > longest:
        raise LoadError(f"`context_length: {length}` is more than this model's {longest} positions.")
    if not 0 < length <= capacity:
        raise LoadError(f"{too_small}, too few for a context of {length or longest}.")
    shortened = config.context_length is None and capacity < longest
    return length, [f"{too_small}, so its context is that and not {longest}."] if shortened else []
