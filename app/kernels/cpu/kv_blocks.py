"""The blocks of the CPU's KV cache.

A block holds PANEL tokens, laid out so that both of attention's matmuls are matmuls with panels: its keys are
one panel, `[head_dim, tokens]`, and its values are panels of `[tokens, PANEL features]`.

In int8 and int16, each token's key and value in each head have a float32 scale. A block's scales follow its
panels. In int16, the other operands are rounded too, and x86 multiplies twice as many of them as of floats.
"""

import math
from typing import Any, TypeAlias

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from app.kernels.cpu.jit import Floats, Ints, llvm_intrinsic, row_at, subroutine, use_widest_vectors
from app.kernels.cpu.softmax import pack_shorts, vector_builder
from app.kernels.cpu.tiles import HAS_INT16, LAYOUTS, PANEL, PanelLayout

Cache: TypeAlias = NDArray[np.uint8]  # [blocks, KV heads, bytes]
FLOAT32, FLOAT16, INT8, INT16 = (
    LAYOUTS.index(PanelLayout(dtype, PANEL))
    for dtype in (torch.float32, torch.float16, torch.int8, torch.int16)
)
FAST_KV_DTYPE = torch.int16 if HAS_INT16 else torch.float16
_MAX_HALF = np.float32(np.finfo(np.float16).max)

# These keep sums of int16 products within 32 bits. Queries and keys are scaled to a norm, which bounds their
# dot product for any head size. A block's sum has at most 32 products of a weight and a value.
_NORM, _MAX_VALUE, MAX_WEIGHT = np.float32(32700), np.float32(2**12 - 1), np.float32(2**14 - 1)
_TINY = np.float32(1e-12)


def allocate(num_blocks: int, heads: int, dim: int, dtype: torch.dtype) -> list[torch.Tensor]:
    """Return a layer's keys and values, which the system backs with memory only as they are first written."""
    key_rows = dim + dim % 2 if dtype == torch.int16 else dim
    shapes: list[tuple[int, ...]] = [(key_rows, PANEL), (-(-dim // PANEL), PANEL, PANEL)]
    if not dtype.is_floating_point:  # with room for the scales
        shapes = [(math.prod(shape) + 4 * PANEL // dtype.itemsize,) for shape in shapes]
    return [_in_huge_pages((num_blocks, heads, *shape), dtype) for shape in shapes]


def _in_huge_pages(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Allocate with NumPy, which unlike torch asks for huge pages. Each block would else miss the TLB."""
    memory = torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8))
    return memory[-memory.data_ptr() % 64 :][: len(memory) - 64].view(dtype).view(shape)


@subroutine
def address(cache: Cache, block: int, head: int) -> int:
    return int(np.int64(cache.ctypes.data) + block * cache.strides[0] + head * cache.strides[1])


@subroutine
def _scales_address(cache: Cache, block: int, head: int) -> int:
    return address(cache, block, head) + int(cache.shape[2]) - 4 * PANEL


@llvm_intrinsic(types.void(types.int64))
def _prefetch_scales(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
    with vector_builder(builder) as b:
        b.prefetch(values[0], 4 * PANEL)


@subroutine
def prefetch_scales(cache: Cache, blocks: Ints, head: int) -> None:
    for block in blocks:
        _prefetch_scales(_scales_address(cache, block, head))


@subroutine
def gather_scales(cache: Cache, blocks: Ints, head: int, first: int, count: int, out: Floats) -> None:
    """Copy the scales of `count` tokens from block `first` on. The others are stale, and become 0."""
    use_widest_vectors()
    out[: first * PANEL].fill(0)
    for index in range(first, len(blocks)):
        source, target = row_at(_scales_address(cache, blocks[index], head), PANEL)[0], out[index * PANEL :]
        for i in range(PANEL):
            target[i] = source[i]
    out[count : len(blocks) * PANEL].fill(0)


@subroutine
def to_int16(x: Floats) -> np.float32:
    """Round a query or key to pairs of int16 at the start of its own memory, and return their scale."""
    squares = _TINY * _TINY
    for i in range(len(x)):
        squares += x[i] * x[i]
    scale = np.float32(np.sqrt(squares) / _NORM)
    pack_shorts(x, np.float32(1) / scale)
    x.view(np.uint16)[len(x)] = 0  # completes the last pair
    return scale


@subroutine
def _largest_magnitude(x: Floats) -> np.float32:
    """Return a vector's largest magnitude, or NaN if it has one: as an integer, that is the largest."""
    bits, largest = x.view(np.int32), np.float32(_TINY).view(np.int32)
    for i in range(len(bits)):
        largest = max(largest, np.int32(bits[i] & 0x7FFFFFFF))
    return np.float32(np.int32(largest).view(np.float32))


@subroutine
def _to_int8(x: Floats) -> np.float32:
    """Round a vector to whole numbers that fit in int8, in place, and return their scale."""
    largest = _largest_magnitude(x)
    inverse = np.float32(127) / largest
    for i in range(len(x)):
        x[i] = np.rint(x[i] * inverse)
    return np.float32(largest / np.float32(127))


@llvm_intrinsic(types.uint16(types.float32))
def _half_bits(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
    return builder.bitcast(builder.fptrunc(values[0], ir.HalfType()), ir.IntType(16))


def _write_vector(x: Floats, block: NDArray[np.uint8], layout: int, first: int, step: int) -> None:
    """Write a vector to every `step`th element of a block. Float16 saturates, and keeps a NaN."""
    if layout == FLOAT32:
        floats = block[4 * first :].view(np.float32)
        for i in range(len(x)):
            floats[i * step] = x[i]
    elif layout == FLOAT16:
        halves = block[2 * first :].view(np.uint16)
        for i in range(len(x)):
            value = _MAX_HALF if x[i] > _MAX_HALF else x[i]
            halves[i * step] = _half_bits(-_MAX_HALF if value < -_MAX_HALF else value)
    else:
        for i in range(len(x)):
            block[first + i * step] = np.int8(x[i])


_write = subroutine(_write_vector, forceinline=True)


@subroutine
def store_key(key: Floats, cache: Cache, layout: int, block: int, head: int, slot: int) -> None:
    """Write a token's key to its slot. This overwrites `key`."""
    scales = row_at(_scales_address(cache, block, head), PANEL)[0]  # if the layout has any
    if layout == INT16:
        scales[slot] = to_int16(key)
        key, layout = key[: (len(key) + 1) // 2], FLOAT32  # a pair is copied as one float
    elif layout == INT8:
        scales[slot] = _to_int8(key)
    _write(key, cache[block, head], layout, slot, PANEL)


@subroutine
def store_value(value: Floats, cache: Cache, layout: int, block: int, head: int, slot: int) -> None:
    """Write a token's value to its slot. This overwrites `value`."""
    scales = row_at(_scales_address(cache, block, head), PANEL)[0]  # if the layout has any
    if layout == INT16:
        scales[slot] = scale = _largest_magnitude(value) / _MAX_VALUE
        pack_shorts(value, np.float32(1) / scale)
    elif layout == INT8:
        scales[slot] = _to_int8(value)
    for first in range(0, len(value), PANEL):
        if layout == INT16:  # each feature of a token lies beside that of its neighbour
            source = value.view(np.uint16)[first : min(len(value), first + PANEL)]
            target = cache[block, head].view(np.uint16)[(first + slot - slot % 2) * PANEL + slot % 2 :]
            for i in range(len(source)):
                target[2 * i] = source[i]
        else:
            _write(value[first : first + PANEL], cache[block, head], layout, (first + slot) * PANEL, 1)
