"""Packs weights into the panels that `tiles` describes, and multiplies by them on one thread."""

from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import binding
from numba import types

from app.kernels.cpu.jit import LANES, Floats, row_at, stack_array, subroutine
from app.kernels.cpu.tiles import INT8_LAYOUT, LAYOUTS, PANEL, TILE_ROWS, PanelLayout, microkernel
from app.quantization.formats import FLOAT_FORMATS, INT8

_GROUP_SIZE = INT8.group_size
_WIDTHS = tuple(layout.width for layout in LAYOUTS)
_ROW_BYTES = tuple(layout.row_bytes for layout in LAYOUTS)


@dataclass(frozen=True)
class Panels:
    """A weight matrix packed into panels, in its own floating-point dtype."""

    data: torch.Tensor  # [panels, depth, width]
    layout: int  # an index into LAYOUTS

    @classmethod
    def pack(cls, weight: torch.Tensor, width: int = PANEL) -> "Panels":
        """Pack an `[out_features, depth]` weight, padded with zeros to whole panels."""
        layout = PanelLayout(FLOAT_FORMATS[weight.dtype], width)
        if padding := -len(weight) % width:
            weight = F.pad(weight, (0, 0, 0, padding))
        if layout.interleaved:
            weight = weight.unflatten(0, (-1, 2, LANES)).transpose(1, 2).flatten(0, 2)
        source = weight.unflatten(0, (-1, width)).transpose(1, 2)
        data = torch.empty(source.shape, dtype=weight.dtype)
        bits = torch.int16 if weight.itemsize == 2 else torch.int32
        np.copyto(data.view(bits).numpy(), source.view(bits).numpy())  # three times as fast as torch's copy
        return cls(data, LAYOUTS.index(layout))

    def rows(self, outputs: torch.Tensor) -> torch.Tensor:
        """Unpack some rows of the weight, so that a tied embedding needs no copy of its own."""
        layout = LAYOUTS[self.layout]
        column = outputs % layout.width
        if layout.interleaved:
            column = column % LANES * 2 + column // LANES
        return self.data[outputs // layout.width, :, column].float()


@dataclass(frozen=True)
class Int8Panels(Panels):
    """A weight matrix quantised to int8 and packed into panels. `data` is `[panels, groups, bytes]`."""

    depth: int

    @classmethod
    def quantize(cls, weight: torch.Tensor) -> "Int8Panels":
        padded = F.pad(weight, (0, -weight.shape[1] % _GROUP_SIZE, 0, -len(weight) % PANEL))
        groups = padded.unflatten(1, (-1, _GROUP_SIZE)).unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1)
        data = torch.empty(*groups.shape[:2], (4 + _GROUP_SIZE) * PANEL, dtype=torch.int8)
        for packed, panel in zip(data, groups, strict=True):  # a float32 copy of the whole could be gigabytes
            integers, scales = INT8.quantize(panel, dim=1)
            packed[:, : 4 * PANEL] = scales.flatten(1).view(torch.int8)
            packed[:, 4 * PANEL :] = integers.flatten(1)
        return cls(data, INT8_LAYOUT, weight.shape[1])

    def rows(self, outputs: torch.Tensor) -> torch.Tensor:
        panel, column = outputs // PANEL, outputs % PANEL
        scales = self.data.view(torch.float32)[panel, :, column]
        integers = self.data.unflatten(2, (-1, PANEL))[panel, :, 4:, column]
        return torch.mul(integers, scales[..., None]).flatten(1)[:, : self.depth]


@subroutine
def panel_bytes(layout: int, depth: int) -> int:
    """Return the size of one panel. In int8, a group's float32 scales take the space of four rows."""
    rows = (depth + _GROUP_SIZE - 1) // _GROUP_SIZE * (4 + _GROUP_SIZE) if layout == INT8_LAYOUT else depth
    return _ROW_BYTES[layout] * rows


@subroutine
def matmul(x: Floats, panels: int, layout: int, y: Floats, add: bool, prefetch: int) -> None:
    """Compute `y (+)= x @ weights` for the panels at an address. `prefetch` is the address read next."""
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
    group = _GROUP_SIZE if layout == INT8_LAYOUT else depth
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
            for start in range(0, depth, group):
                length, adding = min(group, depth - start), int(start > 0 or (is_full and add != 0))
                weights = panel + panel_bytes(layout, start)
                operands = inputs + 4 * start, x_stride, weights, length, *target, adding
                microkernel((layout, height), (*operands, prefetch_at, prefetch_step))
                prefetch_at += prefetch_step * length
            for line in range(0 if is_full else height):
                output = row_at(outputs + line * y_stride, columns - column)[0]
                for index in range(len(output)):
                    output[index] = edge[line, index] + (output[index] if add else np.float32(0))
        panel += size


# Numba would compile the microkernels again into each caller. Behind a C symbol they are compiled once.
_SIGNATURE = types.void(*[types.int64] * 11)
_function = numba.cfunc(_SIGNATURE, cache=True, error_model="numpy")(_matmul)
binding.add_symbol("roundhouse_matmul", _function.address)
_compiled_matmul: Any = types.ExternalFunction("roundhouse_matmul", _SIGNATURE)
