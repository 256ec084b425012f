"""Builds the batch metadata that the Triton kernels read."""

from array import array
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Self

import torch
from torch import Tensor

from app.kernels.devices import upload
from app.kernels.interface import NO_STATE, Span, lora_segments, steering_scales, window_spans
from app.kernels.torch_storage import BLOCK_SIZE

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # the rows that a decode step is padded to
MAX_DECODE_ROWS = 16  # a span this short counts as decoding, because draft tokens make such spans
CHUNK_ROWS = 32
SEGMENT_ROWS = 16

Entry = tuple[int, int, int, int]
PAD_ROW, PAD_TILE = (0, -1, -1, 0), (0, 0, 0, 0)
NUM_SECTIONS = 5
Tensors = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]  # the table and its views


@dataclass(frozen=True)
class CudaMetadata:
    """A step's batch metadata as one table of integers, which reaches the GPU in one copy.

    The other tensors are views of `table`. All but the last are `[n, 4]`, so each is aligned to 16 bytes.
    """

    table: Tensor
    # The position for RoPE, the slot in the KV cache, the slot to leave any recurrent state in, and the
    # address of the adapter's `CudaLoRA.table` if there is one.
    rows: Tensor
    spans: Tensor  # first row, row count, slot of the recurrent state before them, padding
    decode_tiles: Tensor  # first row, row count, position, start of its block table
    prefill_tiles: Tensor  # the same, for up to CHUNK_ROWS of a prompt
    segments: Tensor  # first row, row count, address of the adapter's table, padding
    block_tables: Tensor
    num_rows: int  # that the layers get, which outside a graph is without the padding
    rank: int  # the highest among the adapters, or 0 for none
    bucket: int | None  # if set, all sections but `prefill_tiles` are padded to it
    has_grouped_lora: bool = True  # whether an adapter may change a grouped weight
    has_dora: bool = False
    windowed: "CudaMetadata | None" = None  # for sliding-window layers, if they have their own block tables
    steering: Tensor | None = None  # see `steering_scales`; it is not part of `table`

    @property
    def positions(self) -> Tensor:
        return self.rows[: self.num_rows, 0]

    @classmethod
    def from_spans(cls, spans: Sequence[Span], device: torch.device) -> Self:
        bucket = _bucket(spans)
        rows: list[Entry] = []
        bounds: list[Entry] = []
        decode_tiles: list[Entry] = []
        prefill_tiles: list[Entry] = []
        block_tables: list[int] = []
        for span in spans:
            bounds.append((len(rows), span.length, span.state_slots[0] if span.state_slots else NO_STATE, 0))
            tiles, size = (decode_tiles, 1) if bucket or span.length == 1 else (prefill_tiles, CHUNK_ROWS)
            for offset in range(0, span.length, size):
                count = min(size, span.length - offset)
                tiles.append((len(rows) + offset, count, span.start + offset, len(block_tables)))
            rows += _rows(span)
            block_tables += span.block_table[: -(-(span.start + span.length) // BLOCK_SIZE)]
        adapters = list(lora_segments(spans))
        segments: list[Entry] = [
            (row, min(SEGMENT_ROWS, end - row), lora.address, 0)
            for lora, start, end in adapters
            for row in range(start, end, SEGMENT_ROWS)
        ]
        if bucket:
            rows += [PAD_ROW] * (bucket - len(rows))
            for section in bounds, decode_tiles, segments:
                section += [PAD_TILE] * (bucket - len(section))
        tensors = _upload([rows, bounds, decode_tiles, prefill_tiles, segments], block_tables, device)
        windowed, scales = window_spans(spans), steering_scales(spans)
        return cls(
            *tensors,
            num_rows=sum(span.length for span in spans),
            rank=max((lora.rank for lora, _, _ in adapters), default=0),
            bucket=bucket,
            has_grouped_lora=any(lora.has_groups for lora, _, _ in adapters),
            has_dora=any(lora.has_dora for lora, _, _ in adapters),
            windowed=cls.from_spans(windowed, device) if windowed else None,
            steering=None if scales is None else upload(scales, torch.float32, device),
        )

    @classmethod
    def dummy(
        cls, num_rows: int, rank: int, has_dora: bool, device: torch.device, is_prefill: bool = False
    ) -> Self:
        """Return metadata that is all padding. It launches a real step's kernels, which write nothing."""
        tiles = [PAD_TILE] * num_rows
        tensors = _upload([[PAD_ROW] * num_rows, tiles, tiles, tiles * is_prefill, tiles], [0], device)
        return cls(*tensors, num_rows, rank, None if is_prefill else num_rows, has_dora=has_dora)

    def copy_to(self, buffer: Tensor) -> Self:
        """Copy the table into a CUDA graph's fixed buffer, and return metadata that views the buffer."""
        buffer[: len(self.table)] = self.table
        sections = (self.rows, self.spans, self.decode_tiles, self.prefill_tiles, self.segments)
        views = _with_views(buffer, sections)
        return type(self)(*views, self.num_rows, self.rank, self.bucket, has_dora=self.has_dora)


def max_table_size(max_model_len: int) -> int:
    """Return the largest size of `CudaMetadata.table` for a step that fits a bucket."""
    return BUCKETS[-1] * (4 * NUM_SECTIONS + -(-max_model_len // BLOCK_SIZE))


def _bucket(spans: Sequence[Span]) -> int | None:
    if any(span.length > MAX_DECODE_ROWS for span in spans):
        return None
    rows = sum(span.length for span in spans)
    return next((bucket for bucket in BUCKETS if bucket >= rows), None)


def _rows(span: Span) -> list[Entry]:
    table, address = span.block_table, span.lora.address if span.lora else 0
    # A state is saved only after the last of the rows that would leave it in one slot.
    saved = [-1 if slot == later else slot for slot, later in pairwise([*span.state_slots[1:], NO_STATE])]
    return [
        (at + span.rope_offset, table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE, slot, address)
        for at, slot in enumerate(saved or [-1] * span.length, span.start)
    ]


def _upload(sections: Sequence[Sequence[Entry]], block_tables: list[int], device: torch.device) -> Tensors:
    values = array("q", [*chain.from_iterable(chain(*sections)), *block_tables])
    return _with_views(upload(values, torch.long, device), sections)


def _with_views(table: Tensor, sections: Sequence[Sized]) -> Tensors:
    sizes = list(map(len, sections))
    rows, spans, decode, prefill, segments = table[: 4 * sum(sizes)].view(-1, 4).split(sizes)
    return table, rows, spans, decode, prefill, segments, table[4 * sum(sizes) :]
