"""Splits a batch into micro-batches, each of which is one forward pass, and pads them."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from contextvars import ContextVar
from threading import Event
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from app.errors import ModelFault

T = TypeVar("T")
IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float32]

# A caller that may be cancelled sets this around its call. Once the event is set, no new micro-batch starts.
cancel_event: ContextVar[Event | None] = ContextVar("cancel_event", default=None)


def token_budget(device: str) -> int:
    """Return the most tokens in a micro-batch.

    It is just enough to keep the device busy, because other requests have to wait for the micro-batch.
    """
    return 512 if device == "cpu" else 16384


def group_by_length(lengths: list[int], budget: int) -> Iterator[list[int]]:
    """Yield the indices of each micro-batch, shortest inputs first.

    Padding counts against the budget. An input that is longer than the budget runs alone.
    """
    indices: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if indices and (len(indices) + 1) * lengths[index] > budget:
            yield indices
            indices = []
        indices.append(index)
    if indices:
        yield indices


def run_micro_batches(
    forward: Callable[[list[T]], Iterable[FloatArray]], inputs: list[T], micro_batches: Iterable[list[int]]
) -> list[FloatArray]:
    """Call `forward` on each micro-batch of indices, and return the outputs in the order of `inputs`."""
    outputs: dict[int, FloatArray] = {}
    for indices in micro_batches:
        if (cancelled := cancel_event.get()) and cancelled.is_set():
            raise CancelledError
        outputs.update(zip(indices, forward([inputs[index] for index in indices]), strict=True))
    return [outputs[index] for index in range(len(inputs))]


def halve_on_oom(forward: Callable[[list[T]], Iterable[FloatArray]], inputs: list[T]) -> Sequence[FloatArray]:
    """Call `forward`, and split the inputs in half for as long as the GPU runs out of memory."""
    # The error's traceback holds the activations, so the retry must happen outside the handler.
    with suppress(getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)):
        return list(forward(inputs))
    if len(inputs) == 1:
        raise ModelFault(
            "The GPU ran out of memory on a single input. Shorten it, or leave the model more of the GPU."
        )
    half = len(inputs) // 2
    return [*halve_on_oom(forward, inputs[:half]), *halve_on_oom(forward, inputs[half:])]


def pad(sequences: list[list[int]], pad_id: int, length: int | None = None) -> tuple[IntArray, IntArray]:
    """Return the ids, right-padded to `length` or else to the longest, and their attention mask."""
    lengths = list(map(len, sequences))
    mask = np.arange(length or max(lengths)) < np.array(lengths)[:, None]  # [sequences, length]
    ids = np.full(mask.shape, pad_id, dtype=np.int64)
    ids[mask] = np.concatenate(sequences)
    return ids, mask.astype(np.int64)


def normalize(vectors: FloatArray) -> FloatArray:
    """Scale each row to an L2 norm of 1."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)
    return np.asarray(vectors / norms)
