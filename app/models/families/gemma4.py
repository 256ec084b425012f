"""Gemma 4. The small models share KV between layers and have an embedding for each. One has experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from app.kernels.interface import GELU_TANH, Activations, AttentionSpec, PackedWeight, RoutingSpec
from app.models.families.gemma3 import Gemma3Model
from app.models.layers.batch import ForwardBatch, Parameter, QKNorm, RMSNorm
from app.models.layers.block import Module, Sublayer
from app.models.layers.caches import PagedAttention
from app.models.layers.loader import ModuleLoader
from app.models.layers.mlp import Experts, GatedMLP, Router
from app.models.native import PER_LAYER_INPUTS


@dataclass(frozen=True)
class Gemma4Attention:
    """Attention with a norm on its values too. Without a value projection, the keys serve as values."""

    qkv_proj: PackedWeight
    attend: PagedAttention
    v_norm: RMSNorm
    o_proj: PackedWeight

    def __call__(
        self, x: Activations, batch: ForwardBatch, residual: Activations | None = None
    ) -> Activations:
        k, spec, qkv = batch.kernels, self.attend.spec, batch.linear(x, self.qkv_proj)
        values = batch.rms_norm(k.concat(qkv[:, -spec.kv_size :]), self.v_norm)
        batch.shared[spec.sliding_window] = kv = k.concat(
            qkv[:, spec.q_size : spec.q_size + spec.kv_size], values
        )
        return batch.linear(self.attend(k.concat(qkv[:, : spec.q_size], kv), batch), self.o_proj, residual)


@dataclass(frozen=True)
class SharedKVAttention:
    """Attention over the KV cache of the last layer of its type that has one.

    The kernels always write keys and values, so it passes that layer's again, and they stay as they are.
    """

    q_proj: PackedWeight
    source: PagedAttention
    qk_norm: QKNorm
    o_proj: PackedWeight

    def __call__(
        self, x: Activations, batch: ForwardBatch, residual: Activations | None = None
    ) -> Activations:
        qkv = batch.kernels.concat(
            batch.linear(x, self.q_proj), batch.shared[self.source.spec.sliding_window]
        )
        return batch.linear(self.source(qkv, batch, self.qk_norm), self.o_proj, residual)


@dataclass(frozen=True)
class MLPWithExperts:
    """A sublayer that runs an MLP and a mixture of experts side by side, each between its own norms."""

    mlp: GatedMLP
    mlp_norms: tuple[RMSNorm, RMSNorm]
    router_norm: RMSNorm
    router: Router
    expert_scales: Activations
    experts: Experts
    expert_norms: tuple[RMSNorm, RMSNorm]
    post_norm: RMSNorm

    def __call__(self, x: Activations, batch: ForwardBatch) -> Activations:
        x += self.output(x, batch)
        return x

    def output(self, x: Activations, batch: ForwardBatch) -> Activations:
        ids, weights = self.router(batch.rms_norm(x, self.router_norm) * x.shape[1] ** -0.5, batch)
        self.experts.prefetch(ids, batch)
        dense = self.mlp(batch.rms_norm(x, self.mlp_norms[0]), batch)
        sparse = self.experts(
            batch.rms_norm(x, self.expert_norms[0]), ids, weights * self.expert_scales[ids], batch
        )
        both = batch.rms_norm(dense, self.mlp_norms[1]) + batch.rms_norm(sparse, self.expert_norms[1])
        return batch.rms_norm(both, self.post_norm)


@dataclass(frozen=True)
class PerLayerInput:
    """A sublayer that adds this layer's own embedding of the token, gated by the hidden state."""

    columns: slice  # its own among the per-layer inputs
    gate: PackedWeight
    projection: PackedWeight
    post_norm: RMSNorm

    def __call__(self, x: Activations, batch: ForwardBatch) -> Activations:
        k, own = batch.kernels, batch.shared[PER_LAYER_INPUTS][:, self.columns]
        gated = k.glu(k.concat(batch.linear(x, self.gate), own), GELU_TANH)
        x += batch.rms_norm(batch.linear(gated, self.projection), self.post_norm)
        return x


@dataclass(frozen=True)
class LayerScale:
    """A sublayer that multiplies the hidden states by one number."""

    scalar: Parameter

    def __call__(self, x: Activations, batch: ForwardBatch) -> Activations:
        return batch.scale(x, self.scalar)


class Gemma4Model(Gemma3Model):
    """A Gemma 4 model."""

    norm_offset = 0.0

    @property
    def per_layer_inputs_size(self) -> int:
        return int(self.config.num_hidden_layers * (self.config.hidden_size_per_layer_input or 0))

    def layers(self, load: ModuleLoader, indices: range) -> dict[int, list[Sublayer]]:
        config = self.config
        self._kv_sources: dict[str, Gemma4Attention] = {}  # by layer type
        if size := config.hidden_size_per_layer_input:
            width = self.per_layer_inputs_size
            self._per_layer_table = load.table(
                "embed_tokens_per_layer", config.vocab_size_per_layer_input, width
            )
            self._per_layer_projection = load.linear(load.hidden_size, {"per_layer_model_projection": width})
            self._per_layer_norm = load.norm("per_layer_projection_norm", size)
        return super().layers(load, indices)

    def embed(self, token_ids: Sequence[int], batch: ForwardBatch) -> Activations:
        x, config = batch.with_images(super().embed(token_ids, batch)), self.config
        if size := config.hidden_size_per_layer_input:
            known = [token if token < config.vocab_size_per_layer_input else 0 for token in token_ids]
            for row in batch.images.rows if batch.images else ():
                known[row] = config.pad_token_id or 0
            looked_up = self.kernels.embed(self._per_layer_table, known) * size**0.5
            projected = batch.linear(x, self._per_layer_projection) * config.hidden_size**-0.5
            inputs = batch.rms_norm(projected, self._per_layer_norm) + looked_up
            batch.shared[PER_LAYER_INPUTS] = inputs * 0.5**0.5
        return x

    def layer(self, load: ModuleLoader, index: int) -> list[Sublayer]:
        sublayers = super().layer(load, index)
        if self.config.enable_moe_block:
            sublayers[1] = self._with_experts(load, sublayers[1])
        if size := self.config.hidden_size_per_layer_input:
            gate = load.linear(load.hidden_size, {"per_layer_input_gate": size})
            projection = load.linear(size, {"per_layer_projection": load.hidden_size})
            columns, norm = slice(index * size, (index + 1) * size), load.norm("post_per_layer_input_norm")
            sublayers.append(PerLayerInput(columns, gate, projection, norm))
        return [*sublayers, LayerScale(load.parameter("layer_scalar", 1))]

    def attention(self, load: ModuleLoader, index: int) -> Module:
        spec, bias = self.attention_spec(index), self.has_bias
        sizes, outputs = {"q_proj": spec.q_size}, {"o_proj": load.hidden_size}
        if self._shares_kv(index):
            load.skip("k_proj", "v_proj", "k_norm")
            source = self._kv_sources[self.layer_type(index)].attend
            assert source.qk_norm
            norm = QKNorm.of(load.norm("q_norm", spec.head_dim).weight, source.qk_norm.key, self.kernels)
            q_proj = load.linear(load.hidden_size, sizes, bias)
            return SharedKVAttention(q_proj, source, norm, load.linear(spec.q_size, outputs, bias))
        has_values = spec.sliding_window or not self.config.attention_k_eq_v
        sizes |= dict.fromkeys(["k_proj", "v_proj"] if has_values else ["k_proj"], spec.kv_size)
        self._kv_sources[self.layer_type(index)] = attention = Gemma4Attention(
            load.linear(load.hidden_size, sizes, bias),
            load.attention(spec, self.rope(index), load.qk_norm("q_norm", "k_norm", spec.head_dim)),
            load.unit_norm(spec.head_dim),
            load.linear(spec.q_size, outputs, bias),
        )
        attention.attend.is_always_causal = not spec.sliding_window
        return attention

    def attention_spec(self, index: int) -> AttentionSpec:
        own, window = self.config.per_layer_config[index], self.sliding_window(index)
        return AttentionSpec(
            own.num_attention_heads, own.num_key_value_heads, own.head_dim, sliding_window=window, scale=1.0
        )

    def mlp(self, load: ModuleLoader, index: int) -> Module:
        is_wide = self.config.use_double_wide_mlp and self._shares_kv(index)
        return GatedMLP.load(load, self.config.intermediate_size * (1 + is_wide), activation=GELU_TANH)

    def _shares_kv(self, index: int) -> bool:
        return bool(index >= self.config.num_hidden_layers - self.config.num_kv_shared_layers)

    def _with_experts(self, load: ModuleLoader, dense: Any) -> Sublayer:
        count, top_k, router = self.config.num_experts, self.config.top_k_experts, load / "router"
        return MLPWithExperts(
            dense.module,
            (dense.norm, load.norm("post_feedforward_layernorm_1")),
            RMSNorm(router.parameter("scale", load.hidden_size), load.eps),
            Router(router.linear(load.hidden_size, {"proj": count}), RoutingSpec(top_k)),
            self.kernels.from_torch(router.constant("per_expert_scale", count)),
            Experts(*load.experts(count, self.config.moe_intermediate_size, top_k), GELU_TANH),
            (load.norm("pre_feedforward_layernorm_2"), load.norm("post_feedforward_layernorm_2")),
            dense.post_norm,
        )
