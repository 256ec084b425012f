"""Reads an adapter's LoRA matrices for grouped weights: experts, and the heads of latent attention.

PEFT has saved LoRA on experts in two ways. With `target_parameters`, one pair of matrices covers a whole
stack of experts. With transformers 4, each expert was a module, and has pairs of its own. Tinker
saves a pair of stacks for each projection, of which all experts may share one matrix.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from app.errors import LoadError
from app.kernels.interface import LoRALayerWeights
from app.lora.config import PeftAdapterConfig
from app.lora.tensors import AdapterTensors
from app.models.interface import (
    EXPERT_MODULES,
    ExpertsInfo,
    GroupedProjection,
    LatentProjection,
    NamedModules,
)

Pairs = Iterator[tuple[int, LoRALayerWeights]]  # each with the linear id of its weight
_GRANITE_MODULES = {"gate_up_proj": "input_linear", "down_proj": "output_linear"}  # in transformers 4


def read_grouped(
    config: PeftAdapterConfig, tensors: AdapterTensors, modules: NamedModules
) -> dict[int, list[LoRALayerWeights]]:
    """Take the matrices for all grouped weights, and return them by linear id."""
    reader, layers = _GroupedReader(config, tensors), dict[int, list[LoRALayerWeights]]()
    layouts = reader.stacks, reader.expert_modules, reader.tinker_stacks
    sources = [read(experts) for read in layouts for experts in modules.experts]
    sources += map(reader.latent_projection, modules.latent_projections)
    sources += map(reader.grouped_projection, modules.grouped_projections)
    for pairs in sources:
        for linear_id, pair in pairs:
            layers.setdefault(linear_id, []).append(pair)
    if layers and config.residual_init:
        raise LoadError(f"{config.path} has `{config.residual_init}` on experts or a projection by heads.")
    return layers


def _places(experts: ExpertsInfo) -> list[tuple[int, int, int, int]]:
    """Return the linear id, output offset, outputs and inputs of the gate, up and down projections."""
    hidden, inner = experts.hidden_size, experts.intermediate_size
    gate_up = [(experts.gate_up_id, offset, inner, hidden) for offset in (0, inner)]
    return [*gate_up, (experts.down_id, 0, hidden, inner)]


class _GroupedReader:
    """A reader with a method for each way in which such matrices are saved."""

    def __init__(self, config: PeftAdapterConfig, tensors: AdapterTensors) -> None:
        self._config, self._tensors = config, tensors
        self._saved = tensors.lora_modules

    def stacks(self, experts: ExpertsInfo) -> Pairs:
        hidden = experts.hidden_size
        inner = experts.intermediate_size
        parent = experts.name.removesuffix("experts")
        stacks = {
            "gate_up_proj": (experts.gate_up_id, 2 * inner, hidden),
            "down_proj": (experts.down_id, hidden, inner),
        }
        for stack, (linear_id, outputs, inputs) in stacks.items():
            parameter, module = f"{experts.name}.{stack}", experts.name
            if (granite := parent + _GRANITE_MODULES[stack]) in self._saved:
                parameter, module = f"{granite}.weight", granite
            elif stack == "gate_up_proj" and f"{module}.base_layer" in self._saved:
                module += ".base_layer"  # the wrapper of `down_proj` lies round this one's
            if module in self._saved and self._config.matches_parameter(parameter):
                a, b = self._stack(module, parameter, experts, outputs, inputs)
                b = b[:, experts.gate_up_order] if stack == "gate_up_proj" else b
                yield linear_id, LoRALayerWeights(a, b, self._config.scaling(parameter), 0)

    def expert_modules(self, experts: ExpertsInfo) -> Pairs:
        for parent in {experts.name, experts.name.replace(".mlp.", ".block_sparse_moe.")}:
            for names in EXPERT_MODULES:
                for name, (linear_id, offset, outputs, inputs) in zip(names, _places(experts), strict=True):
                    modules = [f"{parent}.{expert}.{name}" for expert in range(experts.num_experts)]
                    if not self._saved.isdisjoint(modules):
                        yield linear_id, LoRALayerWeights(*self._padded(modules, outputs, inputs), offset)

    def tinker_stacks(self, experts: ExpertsInfo) -> Pairs:
        for name, (linear_id, offset, outputs, inputs) in zip(
            EXPERT_MODULES[1], _places(experts), strict=True
        ):
            if (module := f"{experts.name}.{name}") in self._saved:
                rank = self._config.rank(module)
                a = self._per_expert(f"{module}.lora_A.weight", experts, rank, inputs)
                b = self._per_expert(f"{module}.lora_B.weight", experts, outputs, rank)
                yield linear_id, LoRALayerWeights(a, b, self._config.scaling(module), offset)

    def latent_projection(self, latent: LatentProjection) -> Pairs:
        """Split the pair as its weight is split. All heads share A."""
        if self._config.targets(latent.name):
            sizes, scaling = [latent.key_dim, latent.value_dim], self._config.scaling(latent.name)
            a, b = self._pair(
                latent.name, self._config.rank(latent.name), latent.num_heads * sum(sizes), latent.in_features
            )
            keys, values = b.unflatten(0, (latent.num_heads, -1)).split(sizes, dim=1)
            yield latent.key_id, LoRALayerWeights(keys.mT, a.T[None], scaling, 0)
            yield latent.value_id, LoRALayerWeights(a[None], values, scaling, 0)

    def grouped_projection(self, layer: GroupedProjection) -> Pairs:
        """Split the pair as its weight is split. All groups share A."""
        if self._config.targets(layer.name):
            outputs, scaling = len(layer.linear_ids) * layer.out_features, self._config.scaling(layer.name)
            a, b = self._pair(layer.name, self._config.rank(layer.name), outputs, layer.in_features)
            for linear_id, rows in zip(layer.linear_ids, b.split(layer.out_features), strict=True):
                yield linear_id, LoRALayerWeights(a, rows, scaling, 0)

    def _pair(self, module: str, rank: int, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
        take = self._tensors.take
        return take(f"{module}.lora_A.weight", rank, inputs), take(f"{module}.lora_B.weight", outputs, rank)

    def _per_expert(self, name: str, experts: ExpertsInfo, *shape: int) -> Tensor:
        is_shared = name in self._tensors and self._tensors.shape(name)[0] == 1
        return self._tensors.take(name, 1 if is_shared else experts.num_experts, *shape)

    def _stack(
        self, module: str, parameter: str, experts: ExpertsInfo, outputs: int, inputs: int
    ) -> tuple[Tensor, Tensor]:
        """Return A as `[experts, rank, inputs]` and B as `[experts, outputs, rank]`.

        Before PEFT 0.19.1, a saved A could span the outputs and B the inputs. Only for a square matrix
        does that not show in their shapes.
        """
        if outputs != inputs:
            is_reversed = self._tensors.shape(f"{module}.lora_A.weight")[-1] == outputs
        elif experts.transposed:
            is_reversed = self._config.peft_release == [0, 19, 0]
        else:
            is_reversed = self._config.peft_release < [0, 19, 1]
        count, rank = experts.num_experts, self._config.rank(parameter)
        a, b = self._pair(module, count * rank, *((inputs, outputs) if is_reversed else (outputs, inputs)))
        a, b = a.unflatten(0, (count, rank)), b.unflatten(1, (rank, count)).permute(2, 0, 1)
        return (b.mT, a.mT) if is_reversed else (a, b)

    def _padded(self, modules: list[str], outputs: int, inputs: int) -> tuple[Tensor, Tensor, float]:
        """Stack the experts' own pairs, padded with zeros to the highest rank, and return their scaling."""
        config = self._config
        dtype = self._tensors.dtype(f"{min(self._saved.intersection(modules))}.lora_A.weight")
        ranks = {index: config.rank(name) for index, name in enumerate(modules) if config.matches(name)}
        scalings = {index: config.scaling(modules[index]) for index in ranks}
        highest, common = max(ranks.values(), default=1), max(scalings.values(), default=1) or 1
        a = torch.zeros(len(modules), highest, inputs, dtype=dtype)
        b = torch.zeros(
            len(modules), outputs, highest, dtype=dtype if len(set(scalings.values())) == 1 else torch.float32
        )
        for index, rank in ranks.items():
            a[index, :rank], b[index, :, :rank] = self._pair(modules[index], rank, outputs, inputs)
            b[index] *= scalings[index] / common
        return a, b, common
