"""The linear layer: a product with each part of the base weight, then the bias, then each segment's LoRA.

It is all one kernel, because every return to Python has to wait for the GIL.
"""

from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from app.kernels.cpu import panels
from app.kernels.cpu.jit import Floats, Ints, kernel
from app.kernels.cpu.lora import LORA_ENTRY, MAX_FUSED_PARTS, add_lora, has_dora, move_dora_rows
from app.kernels.cpu.panels import Panels
from app.kernels.cpu.quantized import product
from app.kernels.cpu.quantized.product import PLAN_SIZE, QuantizedPanels

Part: TypeAlias = Panels | QuantizedPanels
LoRABatch: TypeAlias = tuple[Ints, NDArray[Any]]  # the segments and the table that `add_lora` takes
NO_LORA: LoRABatch = np.empty((0, 3), np.int64), np.frombuffer(b"", LORA_ENTRY).reshape(0, 1, MAX_FUSED_PARTS)

# A part's row in a weight's table: its outputs, its address and layout if it is in floats, and else its plan.
PART_OUTPUTS, PART_ADDRESS, PART_LAYOUT, PART_PLAN = range(4)
PART_FIELDS = PART_PLAN + PLAN_SIZE


def part_table(parts: list[Part]) -> Ints:
    """Return what the kernels need to know about each part. The parts must outlive the table."""
    table = np.zeros((len(parts), PART_FIELDS), np.int64)
    for row, part in zip(table, parts, strict=True):
        row[PART_OUTPUTS] = part.out_features
        if isinstance(part, Panels):
            row[PART_ADDRESS], row[PART_LAYOUT] = part.data.data_ptr(), part.layout
        else:
            row[PART_PLAN:] = part.plan
    return table


@dataclass(frozen=True)
class CpuWeight:
    """A linear layer's packed weight and its bias. A fused weight has a part for each of its formats."""

    parts: list[Part]
    table: Ints
    out_features: int
    bias: Floats  # empty if there is none
    linear_id: int

    @classmethod
    def from_parts(cls, parts: list[Part], bias: Floats, linear_id: int) -> Self:
        return cls(parts, part_table(parts), sum(part.out_features for part in parts), bias, linear_id)

    def multiply(
        self, thread_pool: Ints, x: Floats, residual: Floats | None = None, lora: LoRABatch = NO_LORA
    ) -> Floats:
        """Return `x @ weight.T + bias` plus each row's LoRA. Given a `residual`, add to that in place."""
        y = np.empty((len(x), self.out_features), np.float32) if residual is None else residual
        _linear(thread_pool, x, self.table, self.bias, y, y is residual, *lora, self.linear_id)
        return y


@kernel
def _linear(
    thread_pool: Ints,
    x: Floats,
    table: Ints,
    bias: Floats,
    y: Floats,
    add: bool,
    segments: Ints,
    lora_table: NDArray[Any],
    linear_id: int,
) -> None:
    # DoRA rescales the layer's output alone, so its rows' residual waits here.
    waiting = np.zeros((len(y) if add and has_dora(lora_table, linear_id) else 0, y.shape[1]), np.float32)
    if len(waiting):
        move_dora_rows(y, waiting, segments, lora_table, linear_id)
    column = 0
    for part in table:
        columns = y[:, column : column + part[PART_OUTPUTS]]
        if part[PART_ADDRESS]:
            panels.multiply(thread_pool, x, part[PART_ADDRESS], part[PART_LAYOUT], columns, add)
        else:
            product.multiply(thread_pool, x, part[PART_PLAN:], columns, add)
        column += part[PART_OUTPUTS]
    for row in range(len(y)):
        for index in range(len(bias)):
            y[row, index] += bias[index]
    add_lora(thread_pool, x, y, segments, lora_table, linear_id)
    if len(waiting):
        move_dora_rows(waiting, y, segments, lora_table, linear_id)
