"""Batched LoRA on the CPU: two small matmuls for each segment of rows that share an adapter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from app.kernels.cpu.jit import LANES, Floats, Ints, row_at, stack_array, subroutine
from app.kernels.cpu.panels import Panels, matmul, panel_bytes
from app.kernels.cpu.thread_pool import parallel
from app.kernels.cpu.tiles import PANEL, TILE_ROWS
from app.kernels.interface import LoRALayers

# One pair of LoRA matrices: their addresses and layouts, and the output columns that they add to. For a
# grouped weight, a stride leads from one group's matrix to the next. `dora` is an address, or 0.
LORA_ENTRY = np.dtype(
    [(f"{matrix}{field}", np.int64) for matrix in "ab" for field in ("", "_layout", "_stride")]
    + [(field, np.int64) for field in ("rank", "offset", "out_features", "dora")]
    + [("scale", np.float32)],
    align=True,
)
MAX_FUSED_PARTS = 3  # the most projections in one fused weight: query, key and value
RANK_STEP = 64  # a larger rank is computed in steps of this size, which keeps the scratch space fixed
SEGMENT_ROWS = 8 * TILE_ROWS  # the most rows of one adapter in a task

_shrunk = stack_array(SEGMENT_ROWS * RANK_STEP)


@dataclass(frozen=True)
class CpuLoRA:
    """An adapter's LoRA matrices, packed into panels, with a table of their addresses."""

    table: NDArray[Any]  # [num_linear_ids, MAX_FUSED_PARTS] of LORA_ENTRY
    tensors: list[torch.Tensor]  # that the table's addresses point into

    @classmethod
    def pack(cls, layers: LoRALayers, num_linear_ids: int) -> Self:
        packed = cls(np.zeros((num_linear_ids, MAX_FUSED_PARTS), LORA_ENTRY), [])
        for linear_id, pairs in layers.items():
            for part, pair in enumerate(pairs):
                a = packed._add([pair.lora_a], LANES)
                b = packed._add(pair.lora_b.split(RANK_STEP, dim=-1), PANEL)
                columns, rank = pair.lora_b.shape[-2:]
                if pair.dora is not None:
                    packed.tensors.append(pair.dora.float().contiguous())
                dora = 0 if pair.dora is None else packed.tensors[-1].data_ptr()
                packed.table[linear_id, part] = *a, *b, rank, pair.output_offset, columns, dora, pair.scaling
        return packed

    def _add(self, steps: Sequence[torch.Tensor], width: int) -> tuple[int, int, int]:
        """Pack matrices so that each group's lie together, and return their address, layout and stride."""
        groups = steps[0].shape[:-2].numel()
        padded = (F.pad(step, (0, 0, 0, -step.shape[-2] % width)) for step in steps)
        panels = [Panels.pack(step.flatten(0, -2), width) for step in padded]
        self.tensors.append(data := torch.cat([each.data.view(groups, -1) for each in panels], dim=1))
        return data.data_ptr(), panels[0].layout, data[0].nbytes if groups > 1 else 0


@parallel
def _lora_matmul(
    task: int, x: Floats, y: Floats, segments: Ints, lora_table: NDArray[Any], linear_id: int, parts: int
) -> None:
    segment, part = task // parts, task % parts
    adapter, start, end = segments[segment, 0], segments[segment, 1], segments[segment, 2]
    add_pair(x[start:end], y[start:end], lora_table[adapter, linear_id, part], 0)


@subroutine
def add_pair(x: Floats, y: Floats, entry: Any, group: int) -> None:
    """Add the product with one pair of LoRA matrices to `y`, for at most SEGMENT_ROWS rows."""
    a, b = entry["a"] + group * entry["a_stride"], entry["b"] + group * entry["b_stride"]
    outputs = y[:, entry["offset"] : entry["offset"] + entry["out_features"]]
    for rank_start in range(0, entry["rank"], RANK_STEP):
        rank = min(RANK_STEP, entry["rank"] - rank_start)
        padded = (rank + LANES - 1) // LANES * LANES
        shrunk = _shrunk(len(x), padded)
        matmul(x, a, entry["a_layout"], shrunk, False, b)
        for row in range(len(shrunk)):
            for index in range(padded):
                shrunk[row, index] *= entry["scale"]
        a += panel_bytes(entry["a_layout"], x.shape[1]) * (padded // LANES)
        next_b = b + panel_bytes(entry["b_layout"], rank) * ((entry["out_features"] + PANEL - 1) // PANEL)
        for row in range(0, len(x), TILE_ROWS):  # a product this shallow waits for `y`, so go along its rows
            rows = slice(row, row + TILE_ROWS)
            matmul(shrunk[rows, :rank], b, entry["b_layout"], outputs[rows], True, next_b)
        b = next_b
    if entry["dora"]:
        columns = entry["out_features"]
        factors = row_at(entry["dora"], 2 * columns)[0]
        terms = factors[columns:]
        for row in range(len(y)):
            output = y[row, entry["offset"] :]
            for index in range(columns):
                output[index] = output[index] * factors[index] + terms[index]


@subroutine
def add_lora(
    thread_pool: Ints, x: Floats, y: Floats, segments: Ints, lora_table: NDArray[Any], linear_id: int
) -> None:
    """Add each segment's LoRA to `y`.

    A row of `segments` is (adapter, start row, end row), for at most SEGMENT_ROWS rows of `x`. The adapter's
    matrices for this weight are at `lora_table[adapter, linear_id]`, with an entry for each fused projection.
    """
    parts = adapted_parts(lora_table, linear_id)
    if parts:
        _lora_matmul(thread_pool, len(segments) * parts, (x, y, segments, lora_table, linear_id, parts))


@subroutine
def adapted_parts(lora_table: NDArray[Any], linear_id: int) -> int:
    """Return the most pairs of matrices that any adapter has for a weight."""
    parts = 0
    for adapter in range(len(lora_table)):
        while parts < lora_table.shape[2] and lora_table[adapter, linear_id, parts]["rank"]:
            parts += 1
    return parts


@subroutine
def has_dora(lora_table: NDArray[Any], linear_id: int) -> bool:
    addresses = 0
    for adapter in range(len(lora_table)):
        for part in range(lora_table.shape[2]):
            addresses |= lora_table[adapter, linear_id, part]["dora"]
    return addresses != 0


@subroutine
def move_dora_rows(
    source: Floats, target: Floats, segments: Ints, lora_table: NDArray[Any], linear_id: int
) -> None:
    """Add the rows whose adapter is a DoRA to `target`, and zero them in `source`."""
    for segment in segments:
        if has_dora(lora_table[segment[0] : segment[0] + 1], linear_id):
            for row in range(segment[1], segment[2]):
                for index in range(source.shape[1]):
                    target[row, index] += source[row, index]
                    source[row, index] = 0
