"""Packs float weights into the panels that `tiles` describes, and multiplies by them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import binding
from numba import types

from app.kernels.cpu.jit import LANES, Floats, Ints, c_function, row_at, stack_array, subroutine
from app.kernels.cpu.thread_pool import parallel
from app.kernels.cpu.tiles import LAYOUTS, PANEL, TILE_ROWS, PanelLayout, microkernel

_INPUT_BYTES = 2**21  # of the rows that a task keeps in the CPU's caches while the weights stream past
_TASK_WEIGHTS = 32 * 1024  # enough work to be worth claiming
_WIDTHS = tuple(layout.width for layout in LAYOUTS)
_ROW_BYTES = tuple(layout.row_bytes for layout in LAYOUTS)


@dataclass(frozen=True)
class Panels:
    """A weight matrix packed into panels, in its own floating-point dtype."""

    data: torch.Tensor  # [panels, depth, width]
    layout: int  # an index into LAYOUTS
    out_features: int

    @classmethod
    def pack(cls, weight: torch.Tensor, width: int = PANEL) -> "Panels":
        """Pack an `[out_features, depth]` weight, padded with zeros to whole panels."""
        layout, out_features = PanelLayout(weight.dtype, width), len(weight)
        if padding := -len(weight) % width:
            weight = F.pad(weight, (0, 0, 0, padding))
        if layout.interleaved:
            weight = weight.unflatten(0, (-1, 2, LANES)).transpose(1, 2).flatten(0, 2)
        source = weight.unflatten(0, (-1, width)).transpose(1, 2)
        data = torch.empty(source.shape, dtype=weight.dtype)
        bits = torch.int16 if weight.itemsize == 2 else torch.int32
        np.copyto(data.view(bits).numpy(), source.view(bits).numpy())  # three times as fast as torch's copy
        return cls(data, LAYOUTS.index(layout), out_features)

    def rows(self, outputs: Ints) -> Floats:
        """Unpack some rows of the weight, so that a tied embedding needs no copy of its own."""
        layout = LAYOUTS[self.layout]
        column = outputs % layout.width
        if layout.interleaved:
            column = column % LANES * 2 + column // LANES
        return self.data[outputs // layout.width, :, column].float().contiguous().numpy()


@subroutine
def panel_bytes(layout: int, depth: int) -> int:
    return _ROW_BYTES[layout] * depth


@subroutine
def columns_per_task(depth: int, width: int) -> int:
    return max(1, _TASK_WEIGHTS // (depth * width)) * width


@subroutine
def task_shape(x: Floats, row_bytes: int, tile_rows: int, columns: int, width: int) -> tuple[int, int, int]:
    """Split a product into tasks of whole tiles and panels. Return their number, rows and columns."""
    task_rows = max(2, _INPUT_BYTES // (row_bytes * tile_rows)) * tile_rows
    row_tiles = max(1, (len(x) + task_rows - 1) // task_rows)
    task_rows = (len(x) + row_tiles * tile_rows - 1) // (row_tiles * tile_rows) * tile_rows  # the same in all
    task_columns = columns_per_task(x.shape[1], width)
    return row_tiles * ((columns + task_columns - 1) // task_columns), task_rows, task_columns


@parallel
def _multiply_panels(
    task: int, x: Floats, address: int, layout: int, y: Floats, add: bool, task_rows: int, task_columns: int
) -> None:
    column_tiles = (y.shape[1] + task_columns - 1) // task_columns
    row, column = task // column_tiles * task_rows, task % column_tiles * task_columns
    size = panel_bytes(layout, x.shape[1])
    start = address + column // PANEL * size
    block = y[row : row + task_rows, column : column + task_columns]
    matmul(x[row : row + task_rows], start, layout, block, add, start + task_columns // PANEL * size)


@subroutine
def multiply(thread_pool: Ints, x: Floats, address: int, layout: int, y: Floats, add: bool) -> None:
    """Compute `y (+)= x @ weights` on the thread pool."""
    tasks, rows, width = task_shape(x, 4 * x.shape[1], TILE_ROWS, y.shape[1], PANEL)
    _multiply_panels(thread_pool, tasks, (x, address, layout, y, add, rows, width))


@subroutine
def matmul(x: Floats, panels: int, layout: int, y: Floats, add: bool, prefetch: int) -> None:
    """Compute `y (+)= x @ weights` on one thread, for the panels at an address. `prefetch` is read next."""
    inputs, outputs = (x.ctypes.data, x.strides[0]), (y.ctypes.data, y.strides[0])
    _compiled_matmul(*inputs, panels, layout, *outputs, len(x), x.shape[1], y.shape[1], add, prefetch)


_edge = stack_array(TILE_ROWS * PANEL)  # takes the output of a last panel that is not full


def _matmul(
    x: int,
    x_stride: int,
    panel: int,
    layout: int,
    y: int,
    y_stride: int,
    rows: int,
    depth: int,
    columns: int,
    add: int,
    prefetch: int,
) -> None:
    width, size = _WIDTHS[layout], panel_bytes(layout, depth)
    prefetching_rows = min(rows, 2 * TILE_ROWS)  # each of their tiles prefetches part of the next panel
    steps = (prefetching_rows + TILE_ROWS - 1) // TILE_ROWS * depth
    bytes_per_step = (size + steps - 1) // steps
    edge = _edge(TILE_ROWS, PANEL)
    for column in range(0, columns, width):
        prefetch_at = panel + size if column + width < columns else prefetch
        is_full = column + width <= columns
        for row in range(0, rows, TILE_ROWS):
            height = min(TILE_ROWS, rows - row)
            prefetch_step = bytes_per_step if row < prefetching_rows else 0
            inputs, outputs = x + row * x_stride, y + row * y_stride + 4 * column
            target = (outputs, y_stride) if is_full else (np.int64(edge.ctypes.data), 4 * PANEL)
            adding = int(is_full and add != 0)
            operands = inputs, x_stride, panel, depth, *target, adding
            microkernel((layout, height), (*operands, prefetch_at, prefetch_step))
            prefetch_at += prefetch_step * depth
            for line in range(0 if is_full else height):
                output = row_at(outputs + line * y_stride, columns - column)[0]
                for index in range(len(output)):
                    output[index] = edge[line, index] + (output[index] if add else np.float32(0))
        panel += size


# Numba would compile the microkernels again into each caller. Behind a C symbol they are compiled once.
_SIGNATURE = types.void(*[types.int64] * 11)
_function = c_function(_matmul, _SIGNATURE)
binding.add_symbol("roundhouse_matmul", _function.address)
_compiled_matmul: Any = types.ExternalFunction("roundhouse_matmul", _SIGNATURE)
