"""The usual attention layer."""

from dataclasses import dataclass
from typing import Self

from app.kernels.interface import Activations, AttentionSpec, PackedWeight
from app.models.layers.batch import ForwardBatch
from app.models.layers.caches import PagedAttention
from app.models.layers.loader import ModuleLoader
from app.models.rope import Rope


@dataclass(frozen=True)
class Attention:
    """Multi-head or grouped-query attention, with its projections."""

    qkv_proj: PackedWeight
    attend: PagedAttention
    o_proj: PackedWeight

    @classmethod
    def load(
        cls,
        load: ModuleLoader,
        spec: AttentionSpec,
        rope: Rope | None,
        qkv_bias: bool = False,
        o_bias: bool = False,
        qk_norm: bool = False,
    ) -> Self:
        sizes = {"q_proj": spec.q_size, "k_proj": spec.kv_size, "v_proj": spec.kv_size}
        return cls(
            load.linear(load.hidden_size, sizes, qkv_bias),
            load.attention(spec, rope, load.qk_norm("q_norm", "k_norm", spec.head_dim) if qk_norm else None),
            load.linear(spec.q_size, {"o_proj": load.hidden_size}, o_bias),
        )

    def __call__(
        self, x: Activations, batch: ForwardBatch, residual: Activations | None = None
    ) -> Activations:
        return batch.linear(self.attend(batch.linear(x, self.qkv_proj), batch), self.o_proj, residual)
