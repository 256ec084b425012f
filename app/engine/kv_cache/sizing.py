"""Sizes the KV cache, and divides it between full attention, sliding windows and recurrent states."""

from typing import NamedTuple

from app.config import GeneratorConfig
from app.engine.kv_cache.manager import KVCacheManager
from app.engine.kv_cache.recurrent import RecurrentStates
from app.engine.kv_cache.sliding_window import SlidingWindowBlocks
from app.engine.model_runner import DecoderSpec
from app.errors import LoadError

WORKSPACE_FRACTION, MIN_WORKSPACE_GB = 0.1, 0.5  # of free GPU memory, kept for activations and CUDA graphs
# Where other programs share the memory, the cache takes this part of it, or more if one context needs it.
USUAL_SHARE, MAX_SHARE = 1 / 8, 1 / 4
USUAL_CONTEXTS, MIN_USUAL_GB = 4, 1.0
MAX_STATES = 1024  # enough for a GPU's largest batch, and snapshots
_MIN_STATES = 2  # a sequence's own, and the snapshot that it starts from
_FEW_STATES = 8
_MAX_DRAFT_TOKENS = 15


class CachePlan(NamedTuple):
    """The sizes of the cache's pools, and their manager."""

    manager: KVCacheManager
    num_window_blocks: int = 0
    num_states: int = 0
    warnings: tuple[str, ...] = ()


def kv_cache_gb(config: GeneratorConfig, spec: DecoderSpec, context_bytes: int) -> float:
    """Return the size of the KV cache, given the size of one whole context.

    Unless it is configured, it takes all that a share of a GPU has room for, or else a part of the device.
    """
    if spec.available_bytes is None:
        return config.kv_cache_gb or _shared_memory_gb(spec, context_bytes)
    free, min_workspace = spec.available_bytes / 2**30, (len(config.pipeline_stages) or 1) * MIN_WORKSPACE_GB
    workspace = max(min_workspace, WORKSPACE_FRACTION * free)
    size = config.kv_cache_gb or free - workspace - config.adapter_cache_gb
    if not 0 < size <= free - min_workspace - config.adapter_cache_gb:
        asked = f"`kv_cache_gb: {config.kv_cache_gb}`" if config.kv_cache_gb else "a KV cache"
        raise LoadError(
            f"The weights leave {free:.1f} GB of this replica's share of its GPU: too little for {asked}, "
            f"`adapter_cache_gb: {config.adapter_cache_gb}` and activations. Lower those or raise `num_gpus`."
        )
    return size


def _shared_memory_gb(spec: DecoderSpec, context_bytes: int) -> float:
    context = context_bytes * (2 if spec.state_bytes else 1) / 2**30  # recurrent states take up to half
    memory = spec.memory_bytes / 2**30
    usual = min(max(USUAL_CONTEXTS * context, MIN_USUAL_GB), USUAL_SHARE * memory)
    return max(usual, min(1.01 * context, MAX_SHARE * memory))  # the last block may be partly used


def plan_cache(
    spec: DecoderSpec, gb: float, draft_bytes_per_token: int, max_chunk: int, max_in_flight: int, max_len: int
) -> CachePlan:
    """Share out `gb`. A sequence has up to `max_len` tokens, and up to `max_chunk` in each batch."""
    size, budget = spec.block_size, int(gb * 2**30)
    block_bytes = size * (spec.kv_bytes_per_token + draft_bytes_per_token)
    if spec.state_bytes:
        return _with_states(spec, gb, block_bytes)
    num_blocks = budget // block_bytes
    held_tokens = spec.sliding_window + max(size, max_chunk) * (max_in_flight + 1) + _MAX_DRAFT_TOKENS
    needed = held_tokens // size + 3  # the blocks of one sequence
    if not spec.sliding_window or needed >= min(num_blocks, max_len // size):
        return CachePlan(KVCacheManager(num_blocks, size))

    # Sliding-window layers get half as many blocks as they would have. The others get what that saves.
    window_bytes = size * spec.window_bytes_per_token
    if full_bytes := block_bytes - window_bytes:
        num_window_blocks = max(needed, num_blocks // 2)
        num_blocks = (budget - num_window_blocks * window_bytes) // full_bytes
    else:  # all layers have the window, so the other blocks are only ids
        num_window_blocks, num_blocks = num_blocks, num_blocks * -(-max_len // spec.sliding_window)
    group = SlidingWindowBlocks(num_window_blocks, size, spec.sliding_window, max_chunk)
    return CachePlan(KVCacheManager(num_blocks, size, group), num_window_blocks)


def _with_states(spec: DecoderSpec, gb: float, block_bytes: int) -> CachePlan:
    """Give recurrent states up to half of the memory."""
    budget = int(gb * 2**30)
    num_states = min(MAX_STATES, budget // 2 // spec.state_bytes)
    if num_states < _MIN_STATES:
        least = 2 * _MIN_STATES * spec.state_bytes / 2**30
        raise LoadError(
            f"`kv_cache_gb: {gb:.3g}` is too little for this model's state, which needs over {least:.2g}."
        )
    num_blocks = (budget - num_states * spec.state_bytes) // (block_bytes or spec.state_bytes)
    manager = KVCacheManager(num_blocks, spec.block_size, RecurrentStates(num_states, spec.block_size))
    warning = f"`kv_cache_gb: {gb:.3g}` holds the recurrent state of only {num_states} sequences at a time."
    return CachePlan(manager, num_states=num_states, warnings=(warning,) * (num_states < _FEW_STATES))
