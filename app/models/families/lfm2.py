"""LFM2, dense or with experts. Most of its layers mix tokens with a short convolution."""

from dataclasses import dataclass

from app.kernels.interface import Activations, PackedWeight, RoutingSpec
from app.models.families.llama import LlamaModel
from app.models.layers.attention import Attention
from app.models.layers.batch import ForwardBatch
from app.models.layers.block import Module, Residual, Sublayer
from app.models.layers.loader import ModuleLoader
from app.models.layers.mlp import Experts, GatedMLP, MixtureOfExperts, Router
from app.models.layers.recurrent import CausalConv


@dataclass(frozen=True)
class ShortConv:
    """A causal convolution with a gate on its input and another on its output."""

    in_proj: PackedWeight
    conv: CausalConv
    out_proj: PackedWeight

    def __call__(
        self, x: Activations, batch: ForwardBatch, residual: Activations | None = None
    ) -> Activations:
        parts = batch.linear(x, self.in_proj).reshape(len(x), 3, -1)
        return batch.linear(
            parts[:, 1] * self.conv(parts[:, 0] * parts[:, 2], batch), self.out_proj, residual
        )


class Lfm2Model(LlamaModel):
    """An LFM2 or LFM2.5 model."""

    final_norm = "embedding_norm"

    def layer(self, load: ModuleLoader, index: int) -> list[Sublayer]:
        is_conv = self.layer_type(index) == "conv"
        mixer = self.conv(load / "conv") if is_conv else self.attention(load / "self_attn", index)
        mlp = self.mlp(load / "feed_forward", index)
        return [Residual(load.norm("operator_norm"), mixer), Residual(load.norm("ffn_norm"), mlp)]

    def conv(self, load: ModuleLoader) -> Module:
        hidden, bias = load.hidden_size, self.config.conv_bias
        return ShortConv(
            load.linear(hidden, {"in_proj": 3 * hidden}, bias),
            CausalConv.load(load / "conv", hidden, self.config.conv_L_cache, bias, silu=False),
            load.linear(hidden, {"out_proj": hidden}, bias),
        )

    def attention(self, load: ModuleLoader, index: int) -> Module:
        spec = self.attention_spec(index)
        return Attention(
            load.linear(
                load.hidden_size, {"q_proj": spec.q_size, "k_proj": spec.kv_size, "v_proj": spec.kv_size}
            ),
            load.attention(spec, self.rope(index), load.qk_norm("q_layernorm", "k_layernorm", spec.head_dim)),
            load.linear(spec.q_size, {"out_proj": load.hidden_size}),
        )

    def mlp(self, load: ModuleLoader, index: int) -> Module:
        config, hidden, size = self.config, load.hidden_size, self.config.intermediate_size
        if getattr(config, "block_auto_adjust_ff_dim", False):
            size = 2 * size // 3
            if config.block_ffn_dim_multiplier is not None:
                size = int(config.block_ffn_dim_multiplier * size)
                size += -size % config.block_multiple_of
        return GatedMLP(load.linear(hidden, {"w1": size, "w3": size}), load.linear(size, {"w2": hidden}))


class Lfm2MoeModel(Lfm2Model):
    """An LFM2 model with experts in all but its first layers."""

    def mlp(self, load: ModuleLoader, index: int) -> Module:
        config = self.config
        if index < config.num_dense_layers:
            return super().mlp(load, index)
        count, top_k = config.num_experts, config.num_experts_per_tok
        spec = RoutingSpec(
            top_k, True, config.norm_topk_prob, eps=1e-6, scale=float(config.routed_scaling_factor)
        )
        bias = (
            self.kernels.from_torch(load.constant("expert_bias", count)) if config.use_expert_bias else None
        )
        experts = Experts(*load.experts(count, config.moe_intermediate_size, top_k))
        return MixtureOfExperts(Router(load.router("gate", count), spec, bias), experts)
