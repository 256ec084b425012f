"""The grouped product, which multiplies each row by the experts that it chose, and reads no others.

Rows are sorted by their expert and cut into tiles. The sort is stable, so within a tile the rows of one
adapter still lie together.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from app.kernels.cpu import panels
from app.kernels.cpu.jit import Floats, Ints, kernel, subroutine, use_widest_vectors
from app.kernels.cpu.linear import (
    PART_ADDRESS,
    PART_FIELDS,
    PART_LAYOUT,
    PART_OUTPUTS,
    PART_PLAN,
    LoRABatch,
    Part,
    part_table,
)
from app.kernels.cpu.lora import SEGMENT_ROWS, adapted_parts, add_pair
from app.kernels.cpu.quantized import product
from app.kernels.cpu.thread_pool import parallel
from app.kernels.cpu.tiles import PANEL

Mask: TypeAlias = NDArray[np.bool_]  # over the groups


class Groups(Protocol):
    """The packed matrices of a grouped weight, which may not all be in memory."""

    table: Ints  # [groups, parts, PART_FIELDS]; a group with fewer parts is padded with zeros
    out_features: int

    def passes(self, ids: Ints) -> Iterator[Mask]:
        """Yield sets of groups that cover `ids`. A set's rows of `table` are valid until the next."""

    def prefetch(self, ids: Ints) -> None: ...


@dataclass
class ResidentGroups:
    """Matrices that are all in memory."""

    parts: list[list[Part]]  # by group

    def __post_init__(self) -> None:
        self.out_features = sum(part.out_features for part in self.parts[0])
        self.table = np.zeros((len(self.parts), max(map(len, self.parts)), PART_FIELDS), np.int64)
        for rows, parts in zip(self.table, self.parts, strict=True):
            rows[: len(parts)] = part_table(parts)
        self._all = np.ones(len(self.parts), np.bool_)

    def passes(self, ids: Ints) -> Iterator[Mask]:
        yield self._all

    def prefetch(self, ids: Ints) -> None:
        pass


@dataclass(frozen=True)
class CpuGroupedWeight:
    """A grouped weight and its biases."""

    groups: Groups
    bias: Floats  # [groups, out_features], or with no columns
    linear_id: int

    def multiply(self, thread_pool: Ints, x: Floats, ids: Ints, lora: LoRABatch) -> Floats:
        """See `Kernels.grouped_linear`. The result does not depend on how the groups fall into passes."""
        y = np.empty((ids.size, self.groups.out_features), np.float32)
        for mask in self.groups.passes(ids):
            _grouped_linear(thread_pool, x, ids, mask, self.groups.table, self.bias, y, *lora, self.linear_id)
        return y


@subroutine
def _copy(source: NDArray[Any], target: NDArray[Any]) -> None:
    use_widest_vectors()
    for index in range(len(source)):
        target[index] = source[index]


@kernel
def _sort(groups: Ints, mask: Mask) -> tuple[Ints, Ints]:
    """Return the rows whose group is in `mask`, by group, and each tile's group, start and end among them."""
    places = np.zeros(len(mask), np.int64)
    for group in groups:
        places[group] += mask[group]
    tiles, count, end = np.empty((len(groups), 3), np.int64), 0, 0
    for group in range(len(mask)):
        start, end = end, end + places[group]
        places[group] = start
        for first in range(start, end, SEGMENT_ROWS):
            tiles[count, 0], tiles[count, 1], tiles[count, 2] = group, first, min(end, first + SEGMENT_ROWS)
            count += 1
    order = np.empty(end, np.int64)
    for row, group in enumerate(groups):
        if mask[group]:
            order[places[group]] = row
            places[group] += 1
    return order, tiles[:count]


@parallel
def _gather(
    token: int,
    x: Floats,
    groups: Ints,
    places: Ints,
    table: Ints,
    inputs: Floats,
    arranged: Floats,
    records: NDArray[np.uint8],
) -> None:
    """Put one input in the sorted places of its rows, as floats and as each quantised part's record."""
    repeats = len(groups) // len(x)
    plan, record = table[0, 0, :0], records[0, 0]  # the last that was prepared
    for row in range(token * repeats, (token + 1) * repeats):
        place = places[row]
        if place < 0:
            continue
        _copy(x[token, : inputs.shape[1]], inputs[place])
        for index, part in enumerate(table[groups[row]]):
            if not part[PART_OUTPUTS] or part[PART_ADDRESS]:
                continue
            if len(plan) and product.share_records(plan, part[PART_PLAN:]):
                _copy(record, records[index, place])
            else:
                plan, record = part[PART_PLAN:], records[index, place]
                product.prepare(x[token], plan, arranged[token], record)


@parallel
def _multiply(
    task: int,
    tiles: Ints,
    table: Ints,
    inputs: Floats,
    records: NDArray[np.uint8],
    outputs: Floats,
    width: int,
) -> None:
    """Multiply one tile by `width` columns of each part of its group."""
    tasks_per_tile = (outputs.shape[1] + width - 1) // width
    tile, first, column = tiles[task // tasks_per_tile], task % tasks_per_tile * width, 0
    group, start, end = tile[0], tile[1], tile[2]
    for index in range(table.shape[1]):
        part = table[group, index]
        y = outputs[start:end, column : column + part[PART_OUTPUTS]]
        column += part[PART_OUTPUTS]
        if first >= y.shape[1]:
            continue
        if not part[PART_ADDRESS]:
            product.matmul(records[index, start:], part[PART_PLAN:], y, False, first, first + width)
        else:
            size = panels.panel_bytes(part[PART_LAYOUT], inputs.shape[1])
            address, following = part[PART_ADDRESS] + first // PANEL * size, width // PANEL * size
            block = y[:, first : first + width]
            panels.matmul(inputs[start:end], address, part[PART_LAYOUT], block, False, address + following)


@parallel
def _finish(
    tile: int,
    tiles: Ints,
    order: Ints,
    adapters: Ints,
    inputs: Floats,
    outputs: Floats,
    bias: Floats,
    lora_table: NDArray[Any],
    linear_id: int,
    y: Floats,
) -> None:
    """Add one tile's LoRA and bias, and copy its rows to their own places."""
    group, start, end = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
    for place in range(start, end):
        adapter = adapters[order[place]]
        if place + 1 == end or adapters[order[place + 1]] != adapter:
            for part in range(lora_table.shape[2] if adapter >= 0 else 0):
                entry = lora_table[adapter, linear_id, part]
                add_pair(inputs[start : place + 1], outputs[start : place + 1], entry, group)
            start = place + 1
    for place in range(tiles[tile, 1], end):
        for index in range(bias.shape[1]):
            outputs[place, index] += bias[group, index]
        _copy(outputs[place], y[order[place]])


@kernel
def _grouped_linear(
    thread_pool: Ints,
    x: Floats,
    ids: Ints,
    mask: Mask,
    table: Ints,
    bias: Floats,
    y: Floats,
    segments: Ints,
    lora_table: NDArray[Any],
    linear_id: int,
) -> None:
    groups, top_k = ids.reshape(ids.size), ids.shape[1]
    order, tiles = _sort(groups, mask)
    adapters = np.full(len(groups), -1, np.int64)
    for segment in segments:
        adapters[segment[1] * top_k : segment[2] * top_k].fill(segment[0])
    padded = record_bytes = 0
    needs_floats = adapted_parts(lora_table, linear_id) > 0
    for tile in tiles:
        for part in table[tile[0]]:
            if part[PART_ADDRESS]:
                needs_floats = True
            elif part[PART_OUTPUTS]:
                padded = max(padded, part[PART_PLAN + product.INPUTS])
                record_bytes = max(record_bytes, product.record_bytes(part[PART_PLAN:]))

    count, places = len(order), np.full(len(groups), -1, np.int64)
    if not count:
        return
    for place, row in enumerate(order):
        places[row] = place
    inputs = np.empty((count, x.shape[1] * needs_floats), np.float32)
    outputs, arranged = np.empty((count, y.shape[1]), np.float32), np.empty((len(x), padded), np.float32)
    records = np.empty((table.shape[1], count, record_bytes), np.uint8)
    _gather(thread_pool, len(x), (x, groups, places, table, inputs, arranged, records))
    width = panels.columns_per_task(x.shape[1], PANEL)
    _multiply(
        thread_pool, len(tiles) * -(-y.shape[1] // width), (tiles, table, inputs, records, outputs, width)
    )
    _finish(
        thread_pool, len(tiles), (tiles, order, adapters, inputs, outputs, bias, lora_table, linear_id, y)
    )
