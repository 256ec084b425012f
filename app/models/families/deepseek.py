"""DeepSeek-V3, with models that share its `model_type` such as DeepSeek-R1."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from app.kernels.interface import Activations, AttentionSpec, GroupedWeight, PackedWeight, RoutingSpec
from app.models.families.llama import LlamaModel
from app.models.layers.batch import ForwardBatch, RMSNorm
from app.models.layers.block import Module
from app.models.layers.caches import PagedAttention
from app.models.layers.loader import ModuleLoader
from app.models.layers.mlp import Experts, GatedMLP, MixtureOfExperts, Router
from app.models.rope import Rope

_LATENT_NORM_EPS = 1e-6  # whatever the config's is


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention, which caches one short vector for a token instead of all heads' KV.

    The matrix that would expand a latent is absorbed: one half maps each head's query into the latent
    space, and the other maps its output back. In between it is attention with a single KV head, whose key
    and value are both the token's RoPE features followed by its latent. Kernels that can cache that once do.
    """

    in_proj: PackedWeight  # gives the queries or their own latent, then the latent, then the RoPE features
    q_expansion: tuple[RMSNorm, PackedWeight] | None
    kv_norm: RMSNorm
    absorb_keys: GroupedWeight
    absorb_values: GroupedWeight
    rope_dim: int
    is_interleaved: bool  # whether RoPE rotates neighbours, and not halves
    attend: PagedAttention
    o_proj: PackedWeight

    def __call__(
        self, x: Activations, batch: ForwardBatch, residual: Activations | None = None
    ) -> Activations:
        k, spec, rope_dim = batch.kernels, self.attend.spec, self.rope_dim
        projected = batch.linear(x, self.in_proj)
        queries, compressed = k.concat(projected[:, : -spec.head_dim]), projected[:, -spec.head_dim :]
        if self.q_expansion:
            queries = batch.linear(batch.rms_norm(queries, self.q_expansion[0]), self.q_expansion[1])
        queries = queries.reshape(len(x) * spec.num_heads, -1)
        heads = k.from_torch(torch.arange(spec.num_heads, device=k.device).repeat(len(x), 1))

        absorbed = k.grouped_linear(k.concat(queries[:, :-rope_dim]), self.absorb_keys, heads, batch.metadata)
        queries = k.concat(*self._rope_halves(queries), absorbed).reshape(len(x), -1)
        latent = batch.rms_norm(k.concat(compressed[:, :-rope_dim]), self.kv_norm)
        kv = k.concat(*self._rope_halves(compressed), latent)
        y = self.attend(k.concat(queries, *[kv] * spec.kv_parts), batch).reshape(-1, spec.head_dim)
        y = k.grouped_linear(k.concat(y[:, rope_dim:]), self.absorb_values, heads, batch.metadata)
        return batch.linear(y.reshape(len(x), -1), self.o_proj, residual)

    def _rope_halves(self, x: Activations) -> list[Activations]:
        """Return the RoPE features at the end of each row, in the order in which the kernels rotate them."""
        features = x[:, -self.rope_dim :]
        return [features[:, 0::2], features[:, 1::2]] if self.is_interleaved else [features]


class DeepseekV3Model(LlamaModel):
    """A DeepSeek-V3 model: latent attention, and in most layers experts that are chosen by groups."""

    def attention(self, load: ModuleLoader, index: int) -> Module:
        config, hidden, heads = self.config, load.hidden_size, self.config.num_attention_heads
        rank, rope_dim, q_size = config.kv_lora_rank, config.qk_rope_head_dim, heads * config.qk_head_dim
        queries, q_expansion = {"q_proj": q_size}, None
        if q_rank := config.q_lora_rank:
            queries = {"q_a_proj": q_rank}
            q_expansion = (
                load.norm("q_a_layernorm", q_rank, _LATENT_NORM_EPS),
                load.linear(q_rank, {"q_b_proj": q_size}),
            )
        scale = config.qk_head_dim**-0.5 * _yarn_mscale(config.rope_parameters) ** 2
        spec = AttentionSpec(heads, 1, rope_dim + rank, scale=scale, values_are_keys=self.kernels.shares_kv)
        return LatentAttention(
            load.linear(hidden, queries | {"kv_a_proj_with_mqa": rank + rope_dim}, self.has_bias),
            q_expansion,
            load.norm("kv_a_layernorm", rank, _LATENT_NORM_EPS),
            *load.latent_projection("kv_b_proj", heads, config.qk_nope_head_dim, config.v_head_dim, rank),
            rope_dim,
            config.rope_interleave,
            load.attention(spec, Rope.from_config(config, rope_dim)),
            load.linear(heads * config.v_head_dim, {"o_proj": hidden}, self.has_bias),
        )

    def mlp(self, load: ModuleLoader, index: int) -> Module:
        config = self.config
        if index < config.first_k_dense_replace:
            return super().mlp(load, index)
        count, size = config.n_routed_experts, config.moe_intermediate_size
        bias = self.kernels.from_torch(load.constant("gate.e_score_correction_bias", count))
        return MixtureOfExperts(
            Router(load.router("gate", count), _routing(config), bias),
            Experts(*load.experts(count, size, config.num_experts_per_tok)),
            GatedMLP.load(load / "shared_experts", size * config.n_shared_experts),
        )


def _routing(config: Any) -> RoutingSpec:
    return RoutingSpec(
        config.num_experts_per_tok,
        sigmoid=True,
        normalize=bool(config.norm_topk_prob),
        eps=1e-20,
        scale=float(config.routed_scaling_factor),
        num_groups=config.n_group,
        top_groups=config.topk_group,
    )


def _yarn_mscale(rope: dict[str, Any]) -> float:
    """Return the factor by which YaRN scales all of a query and a key, and not only their rotary part."""
    if rope.get("rope_type", "default") == "default" or not (mscale := rope.get("mscale_all_dim")):
        return 1.0
    return float(1 + 0.1 * mscale * math.log(max(1, rope["factor"])))
