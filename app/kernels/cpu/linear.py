"""The linear layer: one matmul with the base weight for the whole batch, then LoRA for each segment."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.kernels.cpu.jit import LANES, Floats, Ints, kernel, stack_array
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

_INPUT_BYTES = 384 * 1024  # of the rows that a task keeps in L2 while the weights stream past
_TASK_WEIGHTS = 32 * 1024  # enough work to be worth claiming

_shrunk = stack_array(SEGMENT_ROWS * RANK_STEP)


@parallel
def _base_matmul(
    task: int,
    x: Floats,
    weight_address: int,
    layout: int,
    bias: Floats,
    y: Floats,
    add: bool,
    task_rows: int,
    task_columns: int,
) -> None:
    column_tiles = (y.shape[1] + task_columns - 1) // task_columns
    row, column = task // column_tiles * task_rows, task % column_tiles * task_columns
    size = panel_bytes(layout, x.shape[1])
    start = weight_address + column // PANEL * size
    block = y[row : row + task_rows, column : column + task_columns]
    matmul(x[row : row + task_rows], start, layout, block, add, start + task_columns // PANEL * size)
    biases = bias[column : column + task_columns]
    for line in range(row, row + len(block)):
        outputs = y[line, column:]
        for index in range(len(biases)):
            outputs[index] += biases[index]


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


@kernel
def linear(
    thread_pool: Ints,
    x: Floats,
    weight_address: int,
    layout: int,
    bias: Floats,
    y: Floats,
    add: bool,
    segments: Ints,
    lora_table: NDArray[Any],
    linear_id: int,
) -> None:
    """Compute `y (+)= x @ weight.T + bias`, and add each segment's LoRA.

    A row of `segments` is (adapter, start row, end row), for at most SEGMENT_ROWS rows of `x`. The adapter's
    matrices for this weight are at `lora_table[adapter, linear_id]`, with an entry for each fused projection.
    """
    task_rows = max(2, _INPUT_BYTES // (4 * x.shape[1] * TILE_ROWS)) * TILE_ROWS
    row_tiles = (len(x) + task_rows - 1) // task_rows
    # All tasks get the same number of rows.
    task_rows = (len(x) + row_tiles * TILE_ROWS - 1) // (row_tiles * TILE_ROWS) * TILE_ROWS
    task_columns = max(1, _TASK_WEIGHTS // (x.shape[1] * PANEL)) * PANEL
    column_tiles = (y.shape[1] + task_columns - 1) // task_columns
    _base_matmul(
        thread_pool,
        row_tiles * column_tiles,
        (x, weight_address, layout, bias, y, add, task_rows, task_columns),
    )

    parts = 0
    for adapter in range(len(lora_table)):
        while parts < lora_table.shape[2] and lora_table[adapter, linear_id, parts]["rank"]:
            parts += 1
    if parts:
        _lora_matmul(thread_pool, len(segments) * parts, (x, y, segments, lora_table, linear_id, parts))
