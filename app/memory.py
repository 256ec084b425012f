"""Giving freed memory back to the system."""

import ctypes
import gc
import sys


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
