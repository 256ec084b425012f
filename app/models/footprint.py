"""The memory that weights hold, in whatever layout the kernels gave them."""

from collections.abc import Iterator
from dataclasses import is_dataclass

import numpy as np
from torch import Tensor


def bytes_held(weights: object) -> int:
    return sum(dict(_buffers(weights)).values())


def _buffers(value: object) -> Iterator[tuple[int, int]]:
    """The address and size of each, so that one which is shared counts once."""
    if isinstance(value, Tensor):
        yield value.untyped_storage().data_ptr(), value.untyped_storage().nbytes()
    elif isinstance(value, np.ndarray):
        yield value.ctypes.data, value.nbytes
    elif is_dataclass(value):
        yield from _buffers(vars(value))
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _buffers(item)
