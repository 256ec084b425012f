"""Batched LoRA on the CPU: two small matmuls for each segment of rows that share an adapter."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.kernels.cpu.jit import LANES, Floats, Ints, stack_array, subroutine
from app.kernels.cpu.panels import matmul, panel_bytes
from app.kernels.cpu.thread_pool import parallel
from app.kernels.cpu.tiles import PANEL, TILE_ROWS

# One pair of LoRA matrices: their addresses and layouts, and the output columns that they add to.
LORA_ENTRY = np.dtype(
    [(field, np.int64) for field in ("a", "a_layout", "b", "b_layout", "rank", "offset", "out_features")]
    + [("scale", np.float32)],
    align=True,
)
MAX_FUSED_PARTS = 3  # the most projections in one fused weight: query, key and value
RANK_STEP = 64  # a larger rank is computed in steps of this size, which keeps the scratch space fixed
SEGMENT_ROWS = 8 * TILE_ROWS  # the most rows of one adapter in a task

_shrunk = stack_array(SEGMENT_ROWS * RANK_STEP)


@parallel
def _lora_matmul(
    task: int, x: Floats, y: Floats, segments: Ints, lora_table: NDArray[Any], linear_id: int, parts: int
) -> None:
    segment, part = task // parts, task % parts
    adapter, start, end = segments[segment, 0], segments[segment, 1], segments[segment, 2]
    entry = lora_table[adapter, linear_id, part]
    a, b = entry["a"], entry["b"]
    outputs = y[start:end, entry["offset"] : entry["offset"] + entry["out_features"]]
    for rank_start in range(0, entry["rank"], RANK_STEP):
        rank = min(RANK_STEP, entry["rank"] - rank_start)
        padded = (rank + LANES - 1) // LANES * LANES
        shrunk = _shrunk(end - start, padded)
        matmul(x[start:end], a, entry["a_layout"], shrunk, False, b)
        for row in range(len(shrunk)):
            for index in range(padded):
                shrunk[row, index] *= entry["scale"]
        a += panel_bytes(entry["a_layout"], x.shape[1]) * (padded // LANES)
        next_b = b + panel_bytes(entry["b_layout"], rank) * ((entry["out_features"] + PANEL - 1) // PANEL)
        matmul(shrunk[:, :rank], b, entry["b_layout"], outputs, True, next_b)
        b = next_b


@subroutine
def add_lora(
    thread_pool: Ints, x: Floats, y: Floats, segments: Ints, lora_table: NDArray[Any], linear_id: int
) -> None:
    """Add each segment's LoRA to `y`.

    A row of `segments` is (adapter, start row, end row), for at most SEGMENT_ROWS rows of `x`. The adapter's
    matrices for this weight are at `lora_table[adapter, linear_id]`, with an entry for each fused projection.
    """
    parts = 0
    for adapter in range(len(lora_table)):
        while parts < lora_table.shape[2] and lora_table[adapter, linear_id, parts]["rank"]:
            parts += 1
    if parts:
        _lora_matmul(thread_pool, len(segments) * parts, (x, y, segments, lora_table, linear_id, parts))
