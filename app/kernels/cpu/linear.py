"""A linear layer: one base product for the whole batch, then each adapter's product for its own rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.kernels.cpu.jit import LANES, Floats, Ints, kernel, scratch
from app.kernels.cpu.panels import multiply, panel_bytes
from app.kernels.cpu.thread_pool import parallel
from app.kernels.cpu.tiles import PANEL, TILE_ROWS

PAIR = np.dtype(
    [(field, np.int64) for field in ("a", "a_format", "b", "b_format", "rank", "column", "columns")]
    + [("scale", np.float32)],
    align=True,
)
RANK_STEP = 64  # a larger rank is split into pairs of this one, which keeps the scratch space fixed
RUN_ROWS = 8 * TILE_ROWS  # rows of one adapter that make a task

_INPUT_BYTES = 384 * 1024  # of the rows that a task keeps in L2 while the weights stream past
_TASK_WEIGHTS = 32 * 1024  # enough work to be worth claiming

_low_rank = scratch(RUN_ROWS * RANK_STEP)


@parallel
def _base(
    task: int, x: Floats, panels: int, form: int, bias: Floats, y: Floats, add: bool, rows: int, columns: int
) -> None:
    across = (y.shape[1] + columns - 1) // columns
    row, column = task // across * rows, task % across * columns
    size = panel_bytes(form, x.shape[1])
    first = panels + column // PANEL * size
    block = y[row : row + rows, column : column + columns]
    multiply(x[row : row + rows], first, form, block, add, first + columns // PANEL * size)
    offsets = bias[column : column + columns]
    for line in range(row, row + len(block)):
        outputs = y[line, column:]
        for index in range(len(offsets)):
            outputs[index] += offsets[index]


@parallel
def _adapters(
    task: int, x: Floats, y: Floats, runs: Ints, pairs: NDArray[Any], site: int, parts: int
) -> None:
    run, part = task // parts, task % parts
    adapter, first, end = runs[run, 0], runs[run, 1], runs[run, 2]
    pair = pairs[adapter, site, part]
    a, b = pair["a"], pair["b"]
    outputs = y[first:end, pair["column"] : pair["column"] + pair["columns"]]
    for done in range(0, pair["rank"], RANK_STEP):
        rank = min(RANK_STEP, pair["rank"] - done)
        padded = (rank + LANES - 1) // LANES * LANES
        low = _low_rank(end - first, padded)
        multiply(x[first:end], a, pair["a_format"], low, False, b)
        for row in range(len(low)):
            for index in range(padded):
                low[row, index] *= pair["scale"]
        a += panel_bytes(pair["a_format"], x.shape[1]) * (padded // LANES)
        following = b + panel_bytes(pair["b_format"], rank) * ((pair["columns"] + PANEL - 1) // PANEL)
        multiply(low[:, :rank], b, pair["b_format"], outputs, True, following)
        b = following


@kernel
def linear(
    board: Ints,
    x: Floats,
    panels: int,
    form: int,
    bias: Floats,
    y: Floats,
    add: bool,
    runs: Ints,
    pairs: NDArray[Any],
    site: int,
) -> None:
    """`runs` is `[adapter, first row, end row]` for each task, and `pairs` is `[adapters, sites, parts]`."""
    rows = max(2, _INPUT_BYTES // (4 * x.shape[1] * TILE_ROWS)) * TILE_ROWS
    down = (len(x) + rows - 1) // rows
    rows = (len(x) + down * TILE_ROWS - 1) // (down * TILE_ROWS) * TILE_ROWS  # evened out
    columns = max(1, _TASK_WEIGHTS // (x.shape[1] * PANEL)) * PANEL
    across = (y.shape[1] + columns - 1) // columns
    _base(board, down * across, (x, panels, form, bias, y, add, rows, columns))

    parts = 0
    for adapter in range(len(pairs)):
        while parts < pairs.shape[2] and pairs[adapter, site, parts]["rank"]:
            parts += 1
    if parts:
        _adapters(board, len(runs) * parts, (x, y, runs, pairs, site, parts))
