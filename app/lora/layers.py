"""From an adapter's tensors to what it changes in each layer."""

from collections import defaultdict

import torch
from torch import Tensor

from app.errors import LoadError
from app.kernels.interface import LowRank
from app.lora.config import AdapterConfig
from app.lora.tensors import SavedTensors
from app.lora.weight import Weight
from app.models.interface import Decoder, Projection
from app.models.lora_weights import Delta, OwnRows, Pair, Patch


class LayerReader:
    def __init__(self, config: AdapterConfig, tensors: SavedTensors, decoder: Decoder) -> None:
        self._config, self._tensors = config, tensors
        self._kernels, self._modules = decoder.kernels, decoder.modules

    def read(self, embedding: Weight, head: Weight) -> Delta:
        pairs, patches = defaultdict(list), defaultdict(list)
        for base in self._modules.projections:
            weight = self._weight(base)
            if pair := self._pair(weight):
                pairs[base.site].append(pair)
            if patch := self._patch(weight, weight.own_rows(), pair):
                patches[base.site].append(patch)

        head_rows, elsewhere = head.own_rows(), self._modules.elsewhere
        rows = head_rows if embedding.has_the_rows_of(head) else embedding.own_rows()
        return Delta(
            pairs=self._kernels.lora(pairs, self._modules.sites) if pairs else None,
            patches=dict(patches),
            embedding=None if embedding.base.name in elsewhere else self._embedding_patch(embedding, rows),
            head=None if head.base.name in elsewhere else self._patch(head, head_rows, self._pair(head)),
            parameters=self._parameters(),
        )

    def _weight(self, base: Projection) -> Weight:
        weight, name = Weight(self._kernels, base, base.outputs), f"{base.name}.weight"
        if self._config.saves(base.name):
            weight.adopt(
                self._tensors.take(name, base.inputs, base.outputs).T
                if base.transposed
                else self._tensors.take(name, base.outputs, base.inputs)
            )
        return weight

    def _pair(self, weight: Weight) -> LowRank | None:
        base = weight.base
        if not self._config.targets(base.name):
            return None
        rank = self._config.rank(base.name)
        a = self._tensors.take(f"{base.name}.lora_A.weight", rank, base.inputs)
        b = self._tensors.take(f"{base.name}.lora_B.weight", weight.size, rank)
        return LowRank(a, b, self._config.scale(base.name), base.column)

    def _patch(self, weight: Weight, own: OwnRows | None, pair: LowRank | None) -> Patch | None:
        base = weight.base
        gain = self._gain(weight, pair.b, pair.a, dim=1) if pair else None
        shift = self._shift(weight, gain)
        unsited = self._unsited(pair.a, pair.b, pair.scale) if pair and not base.site else None
        if not own and not unsited and gain is None and shift is None:
            return None
        columns = slice(base.column, base.column + weight.size)
        return Patch(columns, own, unsited, self._on_device(gain), self._on_device(shift))

    def _embedding_patch(self, weight: Weight, own: OwnRows | None) -> Patch | None:
        name, width = weight.base.name, weight.base.inputs
        if not self._config.targets(name):
            return Patch(slice(0, width), own, pair=None, gain=None, shift=None) if own else None
        rank = self._config.rank(name)
        a = self._tensors.take(f"{name}.lora_embedding_A", rank, weight.size).T
        b = self._tensors.take(f"{name}.lora_embedding_B", width, rank)
        pair, gain = self._unsited(a, b, self._config.scale(name)), self._gain(weight, a, b.T, dim=0)
        return Patch(slice(0, width), own, pair, self._on_device(gain), shift=None)

    def _gain(self, weight: Weight, left: Tensor, right: Tensor, dim: int) -> Tensor | None:
        """DoRA rescales each output of the adapted weight to a magnitude that it has learnt."""
        if not self._config.dora:
            return None
        name = weight.base.name
        norms = weight.norms(left, right.float() * self._config.scale(name), dim)
        return self._tensors.take(f"{name}.lora_magnitude_vector", len(norms)) / norms

    def _shift(self, weight: Weight, gain: Tensor | None) -> Tensor | None:
        base, bias = weight.base, weight.base_bias
        is_due = self._config.saves_bias(base.name) or weight.size > base.outputs
        if base.bias is not None and (is_due or f"{base.name}.bias" in self._tensors):
            bias = self._tensors.take(f"{base.name}.bias", weight.size).float()
        if self._config.lora_bias and self._config.targets(base.name):
            lora_bias = self._tensors.take(f"{base.name}.lora_B.bias", weight.size).float()
            bias = bias + lora_bias * self._config.scale(base.name)
        # The kernels have added the base's bias by the time that the gain is applied.
        shift = bias - (weight.base_bias if gain is None else weight.base_bias * gain)
        return shift if shift.any() else None

    def _parameters(self) -> dict[str, Tensor]:
        own = {}
        for name, base in self._modules.parameters.items():
            module, _, kind = name.rpartition(".")
            if self._config.saves_bias(module) if kind == "bias" else self._config.saves(module):
                saved = self._tensors.take(name, *base.shape).to(base, copy=True)
                if not torch.equal(saved, base):
                    own[name] = saved
        if fixed := own.keys() & self._modules.fixed:
            raise LoadError(f"{self._tensors.path} changes {min(fixed)}, which all rows of a batch share.")
        return own

    def _unsited(self, a: Tensor, b: Tensor, scale: float) -> Pair:
        return Pair(self._kernels.matrix(a, exact=True), self._kernels.matrix(b, exact=True), scale)

    def _on_device(self, vector: Tensor | None) -> Tensor | None:
        return None if vector is None else vector.to(self._kernels.device)
