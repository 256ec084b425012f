"""Matrices stored as panels: packing them, and multiplying by them on one thread."""

from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import binding
from numba import types

from app.kernels.cpu.jit import LANES, Floats, inner, row_at, scratch
from app.kernels.cpu.tiles import FORMATS, PANEL, TILE_ROWS, Format, tile

FLOAT32 = FORMATS.index(Format(torch.float32, PANEL))
_WIDTHS = tuple(form.width for form in FORMATS)
_ROW_BYTES = tuple(form.width * form.dtype.itemsize for form in FORMATS)


@dataclass(frozen=True)
class Panels:
    data: torch.Tensor  # [panels, depth, width]
    format: int

    @classmethod
    def pack(cls, weight: torch.Tensor, width: int = PANEL) -> "Panels":
        """From `[outputs, depth]`, padded with zeros to whole panels."""
        form = Format(weight.dtype, width)
        if spare := -len(weight) % width:
            weight = F.pad(weight, (0, 0, 0, spare))
        if form.interleaved:
            weight = weight.unflatten(0, (-1, 2, LANES)).transpose(1, 2).flatten(0, 2)
        source = weight.unflatten(0, (-1, width)).transpose(1, 2)
        data = torch.empty(source.shape, dtype=weight.dtype)
        bits = torch.int16 if weight.itemsize == 2 else torch.int32
        np.copyto(data.view(bits).numpy(), source.view(bits).numpy())  # three times as fast as torch's copy
        return cls(data, FORMATS.index(form))

    def rows(self, outputs: torch.Tensor) -> torch.Tensor:
        """Those rows of the matrix that was packed, so that a tied embedding needs no copy of its own."""
        form = FORMATS[self.format]
        column = outputs % form.width
        if form.interleaved:
            column = column % LANES * 2 + column // LANES
        return self.data[outputs // form.width, :, column].float()


@inner
def panel_bytes(form: int, depth: int) -> int:
    return _ROW_BYTES[form] * depth


@inner
def multiply(x: Floats, panels: int, form: int, y: Floats, add: bool, then: int) -> None:
    """`y (+)= x @ weights`, for the panels at an address. Meanwhile fetch from `then`, which is read next."""
    shape = len(x), x.shape[1], y.shape[1]
    _compiled(x.ctypes.data, x.strides[0], panels, form, y.ctypes.data, y.strides[0], *shape, add, then)


_edge = scratch(TILE_ROWS * PANEL)


def _multiply(
    x: int,
    x_stride: int,
    panel: int,
    form: int,
    y: int,
    y_stride: int,
    rows: int,
    depth: int,
    columns: int,
    add: int,
    then: int,
) -> None:
    width, size = _WIDTHS[form], panel_bytes(form, depth)
    passes = (rows + TILE_ROWS - 1) // TILE_ROWS
    ahead_step = (_ROW_BYTES[form] + passes - 1) // passes  # each pass fetches its part of the next panel
    edge = _edge(TILE_ROWS, PANEL)
    for column in range(0, columns, width):
        ahead = panel + size if column + width < columns else then
        for row in range(0, rows, TILE_ROWS):
            height = min(TILE_ROWS, rows - row)
            inputs, outputs = x + row * x_stride, y + row * y_stride + 4 * column
            whole = column + width <= columns
            target = (outputs, y_stride, add) if whole else (np.int64(edge.ctypes.data), 4 * PANEL, 0)
            tile((form, height), (inputs, x_stride, panel, depth, *target, ahead, ahead_step))
            if not whole:
                for line in range(height):
                    output = row_at(outputs + line * y_stride, columns - column)[0]
                    for index in range(len(output)):
                        output[index] = edge[line, index] + (output[index] if add else np.float32(0))
            ahead += ahead_step * depth
        panel += size


# Numba would compile all the tiles again into each caller. Behind a C symbol they are compiled once.
_SIGNATURE = types.void(*[types.int64] * 11)
_function = numba.cfunc(_SIGNATURE, cache=True, error_model="numpy")(_multiply)
binding.add_symbol("roundhouse_multiply", _function.address)
_compiled: Any = types.ExternalFunction("roundhouse_multiply", _SIGNATURE)
