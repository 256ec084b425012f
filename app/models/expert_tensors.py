"""Finds a layer's experts in a checkpoint, which has either a module for each or one stack of all."""

from functools import partial

import torch
from torch import Tensor

from app.models.interface import EXPERT_MODULES, ExpertsInfo
from app.models.tensors import CheckpointTensors
from app.quantization.formats import Matrix, StoredMatrix

# One projection: each expert's matrices, whose outputs lie side by side, and any `[experts, outputs]` bias.
StoredExperts = tuple[list[list[StoredMatrix]], Tensor | None]


def take_experts(
    tensors: CheckpointTensors, info: ExpertsInfo, has_bias: bool
) -> tuple[StoredExperts, StoredExperts]:
    """Return the experts' gate and up projections, and their down projections. No matrix is read yet."""
    hidden, inner = info.hidden_size, info.intermediate_size
    for gate, up, down in EXPERT_MODULES:
        if f"{info.name}.0.{gate}.weight" in tensors:
            take = partial(_take_modules, tensors, info, has_bias)
            return take([gate, up], inner, hidden), take([down], hidden, inner)
    take_stack = partial(_take_stack, tensors, info, has_bias)
    gate_up_order = info.gate_up_order if info.transposed else None
    return take_stack("gate_up_proj", 2 * inner, hidden, gate_up_order), take_stack(
        "down_proj", hidden, inner, None
    )


def _take_modules(
    tensors: CheckpointTensors,
    info: ExpertsInfo,
    has_bias: bool,
    modules: list[str],
    outputs: int,
    inputs: int,
) -> StoredExperts:
    names = [[f"{info.name}.{expert}.{module}" for module in modules] for expert in range(info.num_experts)]
    matrices = [
        [
            tensors.matrices.stored(name, inputs, tensors.take_matrix(f"{name}.weight", outputs, inputs))
            for name in own
        ]
        for own in names
    ]
    if not has_bias:
        return matrices, None
    return matrices, torch.stack(
        [torch.cat([tensors.take(f"{name}.bias", outputs) for name in own]) for own in names]
    )


def _take_stack(
    tensors: CheckpointTensors,
    info: ExpertsInfo,
    has_bias: bool,
    module: str,
    outputs: int,
    inputs: int,
    order: Tensor | None,
) -> StoredExperts:
    name, rows = f"{info.name}.{module}", slice(None) if order is None else order
    bias = tensors.take(f"{name}_bias", info.num_experts, outputs)[:, rows] if has_bias else None
    read_expert = tensors.take_stack(name, info.num_experts, outputs, inputs, info.transposed)

    def read(expert: int) -> Matrix:
        return read_expert(expert)[rows]

    names = (f"{info.name}.{expert}.{module}" for expert in range(info.num_experts))
    stored = tensors.matrices.stored
    return [[stored(own, inputs, partial(read, expert))] for expert, own in enumerate(names)], bias
