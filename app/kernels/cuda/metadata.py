"""Builds the batch metadata that the Triton kernels read."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import torch
from torch import Tensor

from app.devices import upload
from app.kernels.interface import Span, lora_segments, steering_scales, window_spans
from app.kernels.torch_storage import BLOCK_SIZE

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # the rows that a decode step is padded to
MAX_DECODE_ROWS = 16  # a span this short counts as decoding, because draft tokens make such spans
CHUNK_ROWS = 32
SEGMENT_ROWS = 16

Entry = tuple[int, ...]
PAD_ROW, PAD_TILE = (0, -1), (0, 0, 0, 0)


@dataclass(frozen=True)
class CudaMetadata:
    """A step's batch metadata as one table of integers, which reaches the GPU in one copy.

    The other tensors are views of `table`. Their widths are even, so that each is aligned to 16 bytes.
    """

    table: Tensor
    rows: Tensor  # [n, 2]: position, slot in the cache
    decode_tiles: Tensor  # [n, 4]: first row, row count, position, start of its block table
    prefill_tiles: Tensor  # the same, for up to CHUNK_ROWS of a prompt
    segments: Tensor  # [n, 4]: first row, row count, address of the adapter's `CudaLoRA.table`, padding
    block_tables: Tensor
    rank: int  # the highest among the adapters, or 0 for none
    bucket: int | None  # if set, `rows`, `decode_tiles` and `segments` are padded to it
    spans: Sequence[Span] = ()  # for the layers that run in torch, which no CUDA graph captures
    windowed: "CudaMetadata | None" = None  # for sliding-window layers, if they have their own block tables
    steering: Tensor | None = None  # see `steering_scales`; it is not part of `table`

    @classmethod
    def from_spans(cls, spans: Sequence[Span], device: torch.device) -> Self:
        bucket = _bucket(spans)
        rows: list[Entry] = []
        decode_tiles: list[Entry] = []
        prefill_tiles: list[Entry] = []
        block_tables: list[int] = []
        for span in spans:
            tiles, size = (decode_tiles, 1) if bucket or span.length == 1 else (prefill_tiles, CHUNK_ROWS)
            for offset in range(0, span.length, size):
                count = min(size, span.length - offset)
                tiles.append((len(rows) + offset, count, span.start + offset, len(block_tables)))
            end = span.start + span.length
            rows += [
                (position, span.block_table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE)
                for position in range(span.start, end)
            ]
            block_tables += span.block_table[: -(-end // BLOCK_SIZE)]
        segments: list[Entry] = [
            (row, min(SEGMENT_ROWS, end - row), lora.table.data_ptr(), 0)
            for lora, start, end in lora_segments(spans)
            for row in range(start, end, SEGMENT_ROWS)
        ]
        if bucket:
            for section, padding in (rows, PAD_ROW), (decode_tiles, PAD_TILE), (segments, PAD_TILE):
                section += [padding] * (bucket - len(section))
        rank = max((span.lora.rank for span in spans if span.lora), default=0)
        packed = cls._packed(
            [rows, decode_tiles, prefill_tiles, segments], block_tables, rank, bucket, device
        )
        windowed, scales = window_spans(spans), steering_scales(spans)
        return replace(
            packed,
            spans=spans,
            windowed=cls.from_spans(windowed, device) if windowed else None,
            steering=None if scales is None else upload(scales, torch.float32, device),
        )

    @classmethod
    def dummy(cls, bucket: int | None, rank: int, device: torch.device) -> Self:
        """Return metadata that is all padding. It launches a real step's kernels, which write nothing."""
        rows, tiles = [PAD_ROW] * (bucket or 1), [PAD_TILE] * (bucket or 1)
        return cls._packed([rows, tiles, [] if bucket else tiles, tiles], [0], rank, bucket, device)

    def copy_to(self, buffer: Tensor) -> Self:
        """Copy the table into a CUDA graph's fixed buffer, and return metadata that views the buffer."""
        buffer[: len(self.table)] = self.table
        sections = (self.rows, self.decode_tiles, self.prefill_tiles, self.segments)
        return type(self)(buffer, *_split_table(buffer, sections), self.rank, self.bucket)

    @classmethod
    def _packed(
        cls,
        sections: Sequence[Sequence[Entry]],
        block_tables: list[int],
        rank: int,
        bucket: int | None,
        device: torch.device,
    ) -> Self:
        table = upload([*chain.from_iterable(chain(*sections)), *block_tables], torch.long, device)
        return cls(table, *_split_table(table, sections), rank, bucket)


def max_table_size(max_model_len: int) -> int:
    """Return the largest size of `CudaMetadata.table` for a step that fits a bucket."""
    return BUCKETS[-1] * (len(PAD_ROW) + 2 * len(PAD_TILE) + -(-max_model_len // BLOCK_SIZE))


def _bucket(spans: Sequence[Span]) -> int | None:
    if any(span.length > MAX_DECODE_ROWS for span in spans):
        return None
    rows = sum(span.length for span in spans)
    return next((bucket for bucket in BUCKETS if bucket >= rows), None)


def _split_table(table: Tensor, sections: Sequence[Sized]) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    sizes = [len(section) * width for section, width in zip(sections, (2, 4, 4, 4), strict=True)]
    rows, decode, prefill, segments, block_tables = table.split([*sizes, len(table) - sum(sizes)])
    return rows.view(-1, 2), decode.view(-1, 4), prefill.view(-1, 4), segments.view(-1, 4), block_tables
