"""Where the rows of a step find earlier tokens, in a layer of compressed attention.

Such a layer remembers two things. The latest tokens are in a **ring**, which is a recurrent state with the
token at `position` in its row `position % size`. Each complete group of `ratio` tokens has an **entry**, in
the KV block of the group's last token, because earlier blocks may already be shared with other sequences.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from app.kernels.devices import upload
from app.kernels.interface import NO_STATE, Span

# Columns of `CompressedLayout.rows`: a row's position, and its span's first position, state slot and index.
POSITION, SPAN_START, STATE_SLOT, SPAN = range(4)


def entries_per_block(block_size: int, ratio: int) -> int:
    return -(-block_size // ratio)


class RingUpdate(NamedTuple):
    """How a step changes rings: some are copied to other slots, and then rows are written to them."""

    copy_from: Tensor
    copy_to: Tensor
    rows: Tensor
    places: Tensor  # of each of `rows`, among the rows of all slots


class EntryLists(NamedTuple):
    """The entries that each row may read: the first `counts[row]` of `slots[lists[row]]`."""

    slots: Tensor
    lists: Tensor
    counts: Tensor


class TokenGroups(NamedTuple):
    """The groups of tokens that a step completes, and the entries of all groups so far."""

    last_rows: Tensor
    slots: Tensor  # for their entries
    visible: EntryLists


class CompressedLayout:
    """The indices that all compressed layers of a step share. They are worked out on the host."""

    def __init__(self, spans: Sequence[Span], block_size: int, device: torch.device) -> None:
        rows = [
            (position, span.start, span.state_slots[0], index)
            for index, span in enumerate(spans)
            for position in range(span.start, span.start + span.length)
        ]
        table = np.array(rows)
        self.rows = upload(table, torch.long, device)
        self.ring_update = cache(partial(_ring_update, spans, device))  # takes the ring's size
        self.groups = cache(partial(_groups, spans, table, block_size, device))  # takes the ratio


def _ring_update(spans: Sequence[Span], device: torch.device, size: int) -> RingUpdate:
    copies, writes, first_row = [], [], 0
    for span in spans:
        source, *targets = span.state_slots
        for slot, count in {slot: count for count, slot in enumerate(targets, 1)}.items():
            if source not in (slot, NO_STATE):
                copies.append((source, slot))
            latest = range(max(0, count - size), count)
            writes += [(first_row + index, slot * size + (span.start + index) % size) for index in latest]
        first_row += span.length
    pairs = (upload(np.array(each, np.int64).reshape(-1, 2), torch.long, device) for each in (copies, writes))
    return RingUpdate(*(column for each in pairs for column in each.unbind(1)))


def _groups(
    spans: Sequence[Span], rows: np.ndarray, block_size: int, device: torch.device, ratio: int
) -> TokenGroups:
    counts, remainders = np.divmod(rows[:, POSITION] + 1, ratio)
    slots = np.zeros((len(spans), max(1, counts.max())), np.int64)
    for own, span in zip(slots, spans, strict=True):
        blocks, offsets = np.divmod(np.arange(ratio - 1, span.start + span.length, ratio), block_size)
        first_slots = np.asarray(span.block_table)[blocks] * entries_per_block(block_size, ratio)
        own[: len(blocks)] = first_slots + offsets // ratio
    last_rows = np.flatnonzero(remainders == 0)
    new_slots = slots[rows[last_rows, SPAN], counts[last_rows] - 1]
    send = partial(upload, dtype=torch.long, device=device)
    visible = EntryLists(send(slots), send(rows[:, SPAN].copy()), send(counts))
    return TokenGroups(send(last_rows), send(new_slots), visible)
