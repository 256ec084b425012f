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
    reader, hidden, inner = _ExpertReader(tensors, info, has_bias), info.hidden_size, info.intermediate_size
    for gate, up, down in EXPERT_MODULES:
        if f"{info.name}.0.{gate}.weight" in tensors:
            return reader.modules([gate, up], inner, hidden), reader.modules([down], hidden, inner)
    gate_up = reader.stack("gate_up_proj", 2 * inner, hidden, info.gate_up_order if info.transposed else None)
    return gate_up, reader.stack("down_proj", hidden, inner, None)


class _ExpertReader:
    """A reader of one projection of all experts, with a method for each way in which they are saved."""

    def __init__(self, tensors: CheckpointTensors, info: ExpertsInfo, has_bias: bool) -> None:
        self._tensors, self._info, self._has_bias = tensors, info, has_bias

    def modules(self, modules: list[str], outputs: int, inputs: int) -> StoredExperts:
        tensors, info = self._tensors, self._info

        def take(name: str) -> StoredMatrix:
            read = tensors.take_matrix(f"{name}.weight", outputs, inputs)
            return tensors.matrices.stored(name, inputs, read)

        names = [[f"{info.name}.{expert}.{each}" for each in modules] for expert in range(info.num_experts)]
        matrices = [list(map(take, own)) for own in names]
        if not self._has_bias:
            return matrices, None
        biases = [torch.cat([tensors.take(f"{name}.bias", outputs) for name in own]) for own in names]
        return matrices, torch.stack(biases)

    def stack(self, module: str, outputs: int, inputs: int, order: Tensor | None) -> StoredExperts:
        tensors, info = self._tensors, self._info
        name, rows = f"{info.name}.{module}", slice(None) if order is None else order
        bias = tensors.take(f"{name}_bias", info.num_experts, outputs)[:, rows] if self._has_bias else None
        read_expert = tensors.take_stack(name, info.num_experts, outputs, inputs, info.transposed)

        def read(expert: int) -> Matrix:
            return read_expert(expert)[rows]

        names = (f"{info.name}.{expert}.{module}" for expert in range(info.num_experts))
        stored = tensors.matrices.stored
        return [[stored(own, inputs, partial(read, expert))] for expert, own in enumerate(names)], bias
