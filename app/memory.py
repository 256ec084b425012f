"""Keeping to a share of the memory, and giving back what is freed."""

import ctypes
import gc
import sys

CUDA_CONTEXT_BYTES = 3 * 2**28  # what a process takes of a card besides what torch allocates


def keep_to_card_share(share: float) -> None:
    """Ray counts fractions of a GPU but enforces none. Past its share, a process now runs out by itself."""
    import torch

    if torch.cuda.is_available():
        _, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(max(0.0, min(share, 1) - CUDA_CONTEXT_BYTES / total))


def spare_card_bytes() -> int | None:
    """What is left of that share. None if the process was given none, as in a user's own program."""
    import torch

    if (fraction := torch.cuda.get_per_process_memory_fraction()) == 1:
        return None
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return min(free, int(fraction * total) - torch.cuda.memory_reserved())


def trim_heap() -> None:
    """glibc keeps what is freed between blocks that are still in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def return_memory() -> None:
    """After a whole model is dropped."""
    gc.unfreeze()
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    trim_heap()
