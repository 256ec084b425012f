"""A step as the kernels read it: one table of integers, sent to the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import torch
from torch import Tensor

from app.devices import upload
from app.kernels.interface import Span, lora_runs
from app.kernels.tensors import BLOCK_SIZE

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # the rows that a decode step is padded to
LONGEST_GUESS = 16  # a span of up to so many rows counts as decoding, as speculation makes them
CHUNK_ROWS = 32
RUN_ROWS = 16

Entry = tuple[int, ...]
NO_ROW, NO_TILE = (0, -1), (0, 0, 0, 0)


@dataclass(frozen=True)
class Plan:
    """The sections are views of `table`. Their widths are even, so that each starts on 16 bytes."""

    table: Tensor
    rows: Tensor  # [n, 2]: position, slot in the cache
    singles: Tensor  # [n, 4]: first row, rows, position, where the sequence's `blocks` start
    chunks: Tensor  # the same, for up to CHUNK_ROWS of a prompt
    runs: Tensor  # [n, 4]: first row, rows, address of their adapter's `Lora.table`, nothing
    blocks: Tensor
    rank: int  # the highest among the adapters, or 0 for none
    bucket: int | None  # if so, `rows`, `singles` and `runs` are padded to it

    @classmethod
    def of(cls, spans: Sequence[Span], device: torch.device) -> Self:
        bucket = _bucket(spans)
        rows: list[Entry] = []
        singles: list[Entry] = []
        chunks: list[Entry] = []
        blocks: list[int] = []
        for span in spans:
            tiles, size = (singles, 1) if bucket or span.length == 1 else (chunks, CHUNK_ROWS)
            for done in range(0, span.length, size):
                tiles.append(
                    (len(rows) + done, min(size, span.length - done), span.start + done, len(blocks))
                )
            end = span.start + span.length
            rows += [
                (position, span.blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE)
                for position in range(span.start, end)
            ]
            blocks += span.blocks[: -(-end // BLOCK_SIZE)]
        runs: list[Entry] = [
            (row, min(RUN_ROWS, end - row), lora.table.data_ptr(), 0)
            for lora, first, end in lora_runs(spans)
            for row in range(first, end, RUN_ROWS)
        ]
        if bucket:
            for section, padding in (rows, NO_ROW), (singles, NO_TILE), (runs, NO_TILE):
                section += [padding] * (bucket - len(section))
        rank = max((span.lora.rank for span in spans if span.lora), default=0)
        return cls._packed([rows, singles, chunks, runs], blocks, rank, bucket, device)

    @classmethod
    def blank(cls, bucket: int | None, rank: int, device: torch.device) -> Self:
        """All padding: it launches every kernel that a step of its kind would, and they touch nothing."""
        rows, tiles = [NO_ROW] * (bucket or 1), [NO_TILE] * (bucket or 1)
        return cls._packed([rows, tiles, [] if bucket else tiles, tiles], [0], rank, bucket, device)

    def moved_to(self, buffer: Tensor) -> Self:
        buffer[: len(self.table)] = self.table
        sections = (self.rows, self.singles, self.chunks, self.runs)
        rows, singles, chunks, runs, blocks = _cut(buffer, [len(section) for section in sections])
        return replace(
            self, table=buffer, rows=rows, singles=singles, chunks=chunks, runs=runs, blocks=blocks
        )

    @classmethod
    def _packed(
        cls,
        sections: Sequence[Sequence[Entry]],
        blocks: list[int],
        rank: int,
        bucket: int | None,
        device: torch.device,
    ) -> Self:
        table = upload([*chain.from_iterable(chain(*sections)), *blocks], torch.long, device)
        return cls(table, *_cut(table, [len(section) for section in sections]), rank, bucket)


def largest_table(positions: int) -> int:
    """Of a step that has a bucket."""
    return BUCKETS[-1] * (len(NO_ROW) + 2 * len(NO_TILE) + -(-positions // BLOCK_SIZE))


def _bucket(spans: Sequence[Span]) -> int | None:
    if any(span.length > LONGEST_GUESS for span in spans):
        return None
    rows = sum(span.length for span in spans)
    return next((bucket for bucket in BUCKETS if bucket >= rows), None)


def _cut(table: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    sizes = [length * width for length, width in zip(lengths, (2, 4, 4, 4), strict=True)]
    rows, singles, chunks, runs, blocks = table.split([*sizes, len(table) - sum(sizes)])
    return rows.view(-1, 2), singles.view(-1, 4), chunks.view(-1, 4), runs.view(-1, 4), blocks
