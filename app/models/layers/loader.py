"""Loads a native model's weights module by module, and lists what adapters and the KV cache need to know."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Self

import torch
from torch import Tensor

from app.kernels.compressed import EntrySpec
from app.kernels.interface import AttentionSpec, GroupedWeight, Kernels, PackedWeight
from app.models.expert_tensors import take_experts
from app.models.interface import ExpertsInfo, GroupedProjection, LatentProjection, Projection
from app.models.layers.batch import Parameter, QKNorm, RMSNorm
from app.models.layers.caches import PagedAttention, PagedEntries, RecurrentState
from app.models.rope import Rope
from app.models.tensors import CheckpointTensors
from app.quantization.formats import Matrix, dense


@dataclass
class Inventory:
    """All that the loaders of one model have loaded."""

    projections: list[Projection] = field(default_factory=list)
    experts: list[ExpertsInfo] = field(default_factory=list)
    latent_projections: list[LatentProjection] = field(default_factory=list)
    grouped_projections: list[GroupedProjection] = field(default_factory=list)
    parameters: dict[str, Tensor] = field(default_factory=dict)
    shared_parameters: set[str] = field(default_factory=set)
    unused: set[str] = field(default_factory=set)  # modules that a checkpoint may have, and no step runs
    attention: list[PagedAttention] = field(default_factory=list)
    entries: list[PagedEntries] = field(default_factory=list)
    states: list[RecurrentState] = field(default_factory=list)
    num_parameters: int = 0  # that one token reads
    num_linear_ids: int = 1


@dataclass(frozen=True)
class ModuleLoader:
    """A loader of the tensors under one module's name. `load / "mlp"` is the loader of a child."""

    tensors: CheckpointTensors
    kernels: Kernels
    inventory: Inventory
    hidden_size: int
    eps: float
    norm_offset: float  # some families store a norm's weight less one
    prefix: str = ""
    takes_lora: bool = True

    def __truediv__(self, child: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{child}.")

    def linear(self, in_features: int, outputs: Mapping[str, int], bias: bool = False) -> PackedWeight:
        """Load one or more linear layers that read the same input, by name and size, as one fused weight."""
        return self._linear(in_features, outputs, bias, quantized=True)

    def router(
        self, name: str, num_experts: int, bias: bool = False, formerly: str | None = None
    ) -> PackedWeight:
        """Load a router, which is never quantised. `formerly` is its name in a layer of transformers 4."""
        weight = self._linear(self.hidden_size, {name: num_experts}, bias, quantized=False)
        self.inventory.projections[-1] = router = replace(self.inventory.projections[-1], is_optional=True)
        if formerly:
            self.inventory.projections.append(replace(router, name=self._in_layer(formerly)))
        return weight

    def alias(self, name: str, weight: PackedWeight, in_features: int, out_features: int) -> None:
        """Let adapters target a whole fused weight by another `name`, which starts from the layer."""
        alias = Projection(self._in_layer(name), weight, in_features, out_features, None, weight.linear_id)
        self.inventory.projections.append(replace(alias, is_optional=True))

    def experts(
        self, num_experts: int, size: int, top_k: int, bias: bool = False, transposed: bool = False
    ) -> tuple[GroupedWeight, GroupedWeight]:
        """Load the gate and up projections of the child `experts`, and their down projections."""
        name, linear_id = f"{self.prefix}experts", self._new_linear_id()
        info = ExpertsInfo(
            name, num_experts, self.hidden_size, size, linear_id, self._new_linear_id(), transposed
        )
        self.inventory.experts.append(info)
        self.inventory.num_parameters += 3 * top_k * size * self.hidden_size
        gate_up, down = take_experts(self.tensors, info, bias)
        return self.kernels.load_experts(*gate_up, linear_id), self.kernels.load_experts(*down, info.down_id)

    def latent_projection(
        self, name: str, num_heads: int, key_dim: int, value_dim: int, rank: int
    ) -> tuple[GroupedWeight, GroupedWeight]:
        """Load the matrix that expands a latent to keys and values, as the two halves that absorb it."""
        name, ids = self.prefix + name, (self._new_linear_id(), self._new_linear_id())
        self.inventory.latent_projections.append(
            LatentProjection(name, num_heads, key_dim, value_dim, rank, *ids)
        )
        weight = dense(self.tensors.take_matrix(f"{name}.weight", num_heads * (key_dim + value_dim), rank)())
        self.inventory.num_parameters += weight.numel()
        keys, values = weight.unflatten(0, (num_heads, -1)).split([key_dim, value_dim], dim=1)
        return self.kernels.pack_grouped(keys.mT, ids[0]), self.kernels.pack_grouped(values, ids[1])

    def grouped_projection(self, name: str, num_groups: int, inputs: int, outputs: int) -> list[PackedWeight]:
        """Load a linear layer that has `outputs` rows for each group of `inputs`, as a weight for each."""
        name, ids = self.prefix + name, [self._new_linear_id() for _ in range(num_groups)]
        self.inventory.grouped_projections.append(GroupedProjection(name, inputs, outputs, ids))
        self.inventory.num_parameters += num_groups * inputs * outputs
        read_all = cache(self.tensors.take_matrix(f"{name}.weight", num_groups * outputs, inputs))

        def read(group: int) -> Matrix:
            return read_all()[group * outputs : (group + 1) * outputs]

        stored = self.tensors.matrices.stored
        return [
            self.kernels.load_weight([stored(f"{name}.{group}", inputs, partial(read, group))], None, own_id)
            for group, own_id in enumerate(ids)
        ]

    def table(self, name: str, rows: int, width: int) -> PackedWeight:
        """Load an embedding that adapters cannot change."""
        name = self.prefix + name
        read = self.tensors.take_matrix(f"{name}.weight", rows, width)
        return self.kernels.load_weight([self.tensors.matrices.stored(name, width, read)])

    def norm(
        self, name: str, size: int | None = None, eps: float | None = None, offset: float | None = None
    ) -> RMSNorm:
        offset = self.norm_offset if offset is None else offset
        return RMSNorm(self.parameter(f"{name}.weight", size or self.hidden_size, offset), eps or self.eps)

    def unit_norm(self, size: int) -> RMSNorm:
        """Return an RMS norm without a weight."""
        ones = torch.ones(size, dtype=torch.float32)
        return RMSNorm(Parameter("", ones, self.kernels.pack_vector(ones)), self.eps)

    def qk_norm(self, query: str, key: str, head_dim: int) -> QKNorm:
        return QKNorm.of(self.norm(query, head_dim).weight, self.norm(key, head_dim).weight, self.kernels)

    def parameter(self, name: str, size: int, offset: float = 0.0) -> Parameter:
        """Load a vector that an adapter may replace. It is used with `offset` added."""
        saved = self.tensors.take(name := self.prefix + name, size)
        self.inventory.parameters[name] = own = saved.to(
            self.kernels.device, self.kernels.activation_dtype, copy=True
        )
        return Parameter(name, own, self.kernels.pack_vector(saved.float() + offset), offset)

    def constant(self, name: str, *shape: int) -> Tensor:
        """Load a tensor that all rows of a batch share, in float32."""
        saved = self.tensors.take(name := self.prefix + name, *shape)
        self.inventory.shared_parameters.add(name)
        self.inventory.parameters[name] = saved.to(self.kernels.device, torch.float32, copy=True)
        return self.inventory.parameters[name]

    def indices(self, name: str, count: int, *shape: int) -> Tensor:
        """Load a table of indices into `count` things."""
        return self.tensors.take_indices(self.prefix + name, count, *shape).to(self.kernels.device)

    def skip(self, *modules: str) -> None:
        """Allow tensors for modules that take no part in the computation."""
        self.inventory.unused.update(self.prefix + module for module in modules)

    def attention(
        self, spec: AttentionSpec, rope: Rope | None, qk_norm: QKNorm | None = None
    ) -> PagedAttention:
        self.inventory.attention.append(PagedAttention(replace(spec, eps=self.eps), rope, qk_norm))
        return self.inventory.attention[-1]

    def entries(self, dim: int, ratio: int) -> PagedEntries:
        spec = EntrySpec(1, 1, dim, ratio=ratio, block_size=self.kernels.block_size)
        self.inventory.entries.append(PagedEntries(spec))
        return self.inventory.entries[-1]

    def state(self, *shape: int) -> RecurrentState:
        self.inventory.states.append(RecurrentState(shape))
        return self.inventory.states[-1]

    def _linear(
        self, in_features: int, outputs: Mapping[str, int], has_bias: bool, quantized: bool
    ) -> PackedWeight:
        sizes, source = {self.prefix + name: size for name, size in outputs.items()}, self.tensors.matrices
        stored, bias = [], None
        for name, size in sizes.items():
            read = self.tensors.take_matrix(f"{name}.weight", size, in_features)
            stored.append(source.stored(name, in_features, read, quantized))
        if has_bias:
            bias = torch.cat(
                [self.tensors.take(f"{name}.bias", size) for name, size in sizes.items()]
            ).float()
        linear_id, offset = self._new_linear_id(), 0
        fused = self.kernels.load_weight(stored, bias, linear_id)
        for name, size in sizes.items():
            own_bias = None if bias is None else bias[offset : offset + size]
            quantizer = source.quantizer(name, in_features) if quantized else None
            self.inventory.projections.append(
                Projection(name, fused, in_features, size, own_bias, linear_id, offset, quantizer=quantizer)
            )
            offset += size
        self.inventory.num_parameters += in_features * offset
        return fused

    def _new_linear_id(self) -> int:
        if not self.takes_lora:
            return 0
        self.inventory.num_linear_ids += 1
        return self.inventory.num_linear_ids - 1

    def _in_layer(self, name: str) -> str:
        return ".".join([*self.prefix.split(".")[:3], name])  # after `model.layers.N`
