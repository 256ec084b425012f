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
from app.kernels.cpu.tiles import FORMATS, INT8_GROUP, PANEL, TILE_ROWS, Format, tile

FLOAT32 = FORMATS.index(Format(torch.float32, PANEL))
INT8 = FORMATS.index(Format(torch.int8, PANEL))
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


@dataclass(frozen=True)
class Int8Panels(Panels):
    """`data` is `[panels, groups, bytes]`. Each group of an output's weights has a scale of its own."""

    depth: int

    @classmethod
    def quantise(cls, weight: torch.Tensor) -> "Int8Panels":
        padded = F.pad(weight, (0, -weight.shape[1] % INT8_GROUP, 0, -len(weight) % PANEL))
        groups = padded.unflatten(1, (-1, INT8_GROUP)).unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1)
        data = torch.empty(*groups.shape[:2], (4 + INT8_GROUP) * PANEL, dtype=torch.int8)
        for packed, panel in zip(data, groups, strict=True):  # a float32 copy of the whole could be gigabytes
            scales = panel.abs().amax(dim=1, keepdim=True).float() / 127
            packed[:, : 4 * PANEL] = scales.flatten(1).view(torch.int8)
            packed[:, 4 * PANEL :] = (panel / scales.clamp(min=1e-30)).round().flatten(1)
        return cls(data, INT8, weight.shape[1])

    def rows(self, outputs: torch.Tensor) -> torch.Tensor:
        panel, column = outputs // PANEL, outputs % PANEL
        scales = self.data.view(torch.float32)[panel, :, column]
        integers = self.data.unflatten(2, (-1, PANEL))[panel, :, 4:, column]
        return torch.mul(integers, scales[..., None]).flatten(1)[:, : self.depth]


@inner
def panel_bytes(form: int, depth: int) -> int:
    rows = (depth + INT8_GROUP - 1) // INT8_GROUP * (4 + INT8_GROUP) if form == INT8 else depth
    return _ROW_BYTES[form] * rows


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
    group = INT8_GROUP if form == INT8 else depth
    fetching = min(rows, 2 * TILE_ROWS)  # the passes for these rows each fetch their part of the next panel
    steps = (fetching + TILE_ROWS - 1) // TILE_ROWS * depth
    share = (size + steps - 1) // steps
    edge = _edge(TILE_ROWS, PANEL)
    for column in range(0, columns, width):
        ahead = panel + size if column + width < columns else then
        whole = column + width <= columns
        for row in range(0, rows, TILE_ROWS):
            height, ahead_step = min(TILE_ROWS, rows - row), share if row < fetching else 0
            inputs, outputs = x + row * x_stride, y + row * y_stride + 4 * column
            target = (outputs, y_stride) if whole else (np.int64(edge.ctypes.data), 4 * PANEL)
            for start in range(0, depth, group):
                span, adding = min(group, depth - start), int(start > 0 or (whole and add != 0))
                weights = panel + panel_bytes(form, start)
                tile(
                    (form, height),
                    (inputs + 4 * start, x_stride, weights, span, *target, adding, ahead, ahead_step),
                )
                ahead += ahead_step * span
            for line in range(0 if whole else height):
                output = row_at(outputs + line * y_stride, columns - column)[0]
                for index in range(len(output)):
                    output[index] = edge[line, index] + (output[index] if add else np.float32(0))
        panel += size


# Numba would compile all the tiles again into each caller. Behind a C symbol they are compiled once.
_SIGNATURE = types.void(*[types.int64] * 11)
_function = numba.cfunc(_SIGNATURE, cache=True, error_model="numpy")(_multiply)
binding.add_symbol("roundhouse_multiply", _function.address)
_compiled: Any = types.ExternalFunction("roundhouse_multiply", _SIGNATURE)
