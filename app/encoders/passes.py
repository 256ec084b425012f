"""Cutting a batch of token rows into forward passes, and padding them."""

from collections.abc import Callable, Iterator, Sized
from concurrent.futures import CancelledError
from contextlib import suppress
from contextvars import ContextVar
from threading import Event
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from app.errors import ModelFault

Row = TypeVar("Row", bound=Sized)  # its length is its number of tokens
Item = TypeVar("Item")
Rows = list[list[int]]
Ids = NDArray[np.int64]  # [rows, width]
Vectors = NDArray[np.float32]  # [rows, dim]

# Set around a call whose caller may leave. Once the event is set, no further pass of that call begins.
caller_left: ContextVar[Event | None] = ContextVar("caller_left", default=None)


def check_caller() -> None:
    if (left := caller_left.get()) and left.is_set():
        raise CancelledError


def token_budget(device: torch.device) -> int:
    """Tokens in a pass: enough to keep the device busy, and no more, as other requests wait for its end."""
    return 512 if device.type == "cpu" else 16384


def in_passes(forward: Callable[[list[Row]], Vectors], rows: list[Row], budget: int) -> Vectors:
    """`forward` over all the rows, in passes of similar lengths."""
    passes = list(plan(list(map(len, rows)), budget))
    vectors = []
    for members in passes:
        check_caller()
        vectors.append(forward([rows[index] for index in members]))
    return np.concatenate(vectors)[np.argsort(np.concatenate(passes))]


def within_memory(forward: Callable[[list[Item]], Vectors], items: list[Item]) -> Vectors:
    """One pass, or halves of it for as long as the GPU runs out of memory."""
    with suppress(torch.OutOfMemoryError):  # its traceback holds the pass's tensors, so retry outside
        return forward(items)
    if len(items) == 1:
        raise ModelFault(
            "The GPU ran out of memory on a single input. Shorten it, or leave the model more of the card."
        )
    half = len(items) // 2
    return np.concatenate([within_memory(forward, items[:half]), within_memory(forward, items[half:])])


def plan(widths: list[int], budget: int) -> Iterator[list[int]]:
    """The indices of each pass, narrowest first. A row wider than the budget gets a pass to itself."""
    members: list[int] = []
    for index in sorted(range(len(widths)), key=widths.__getitem__):
        if members and (len(members) + 1) * widths[index] > budget:
            yield members
            members = []
        members.append(index)
    yield members


def pad(rows: Rows, width: int, pad_id: int) -> tuple[Ids, Ids]:
    mask = np.arange(width) < np.array([len(row) for row in rows])[:, None]
    ids = np.full(mask.shape, pad_id, dtype=np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask.astype(np.int64)
