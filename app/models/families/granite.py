"""The Granite family: dense, with experts, and Granite 4's hybrids with Mamba-2 layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from app.kernels.interface import Activations, AttentionSpec, PackedWeight, RoutingSpec, ScanSpec
from app.models.families.llama import LlamaModel
from app.models.layers.batch import ForwardBatch, Parameter, RMSNorm
from app.models.layers.block import Module, Residual, Sublayer
from app.models.layers.loader import ModuleLoader
from app.models.layers.mlp import Experts, GatedMLP, MixtureOfExperts, Router
from app.models.layers.recurrent import CausalConv, Scan
from app.models.rope import Rope


@dataclass(frozen=True)
class Mamba2:
    """A Mamba-2 layer. As linear attention, its `x` is the value, `B` the key and `C` the query."""

    in_proj: PackedWeight  # gives the gate, then x, B and C, then the time steps
    inner_size: int
    conv: CausalConv
    scan: Scan
    group_norm: RMSNorm
    norm_weight: Parameter
    out_proj: PackedWeight

    def __call__(
        self, x: Activations, batch: ForwardBatch, residual: Activations | None = None
    ) -> Activations:
        k, inner, projected = batch.kernels, self.inner_size, batch.linear(x, self.in_proj)
        conv_end = inner + self.conv.weights.shape[1]
        xbc = self.conv(k.concat(projected[:, inner:conv_end]), batch)
        bc = xbc[:, inner:].reshape(len(x), 2, -1)
        y = self.scan(k.concat(bc[:, 1], bc[:, 0], xbc[:, :inner]), k.concat(projected[:, conv_end:]), batch)
        y = batch.rms_norm(k.glu(k.concat(projected[:, :inner], y)), self.group_norm)
        return batch.linear(batch.scale(y, self.norm_weight), self.out_proj, residual)


class GraniteModel(LlamaModel):
    """A Granite model: Llama with multipliers on its embedding, attention, residuals and logits."""

    def layer(self, load: ModuleLoader, index: int) -> list[Sublayer]:
        scale = self.config.residual_multiplier
        return [
            Residual(load.norm("input_layernorm"), self.mixer(load, index), scale=scale),
            Residual(load.norm("post_attention_layernorm"), self.feed_forward(load), scale=scale),
        ]

    def feed_forward(self, load: ModuleLoader) -> Module:
        hidden, inner = load.hidden_size, self.config.intermediate_size
        mlp = GatedMLP.load(load / "mlp", inner, self.config.mlp_bias)
        # A GGUF file of a dense Granite 4 model has this architecture, and its adapters have these names.
        load.alias("shared_mlp.input_linear", mlp.gate_up_proj, hidden, 2 * inner)
        load.alias("shared_mlp.output_linear", mlp.down_proj, inner, hidden)
        return mlp

    def attention_spec(self, index: int) -> AttentionSpec:
        return replace(super().attention_spec(index), scale=self.config.attention_multiplier)

    def embed(self, token_ids: Sequence[int], batch: ForwardBatch) -> Activations:
        return super().embed(token_ids, batch) * self.config.embedding_multiplier

    def logits(self, hidden_states: Activations, batch: ForwardBatch) -> Activations:
        logits = super().logits(hidden_states, batch)
        logits /= self.config.logits_scaling
        return logits


class GraniteMoeModel(GraniteModel):
    """A Granite model with experts, a shared MLP, or both."""

    renames = (
        (r"moe\.input_linear\.weight", "moe.experts.gate_up_proj"),
        (r"moe\.output_linear\.weight", "moe.experts.down_proj"),
        (r"moe\.router\.layer\.", "moe.router."),
    )

    def feed_forward(self, load: ModuleLoader) -> Module:
        config, hidden, shared = self.config, load.hidden_size, None
        if inner := getattr(config, "shared_intermediate_size", 0):
            mlp = load / "shared_mlp"
            shared = GatedMLP(
                mlp.linear(hidden, {"input_linear": 2 * inner}), mlp.linear(inner, {"output_linear": hidden})
            )
        if shared and not config.num_local_experts:
            return shared
        count, top_k, moe = config.num_local_experts, config.num_experts_per_tok, load / "block_sparse_moe"
        router = Router(
            moe.router("router", count, formerly="block_sparse_moe.router.layer"), RoutingSpec(top_k)
        )
        return MixtureOfExperts(router, Experts(*moe.experts(count, config.intermediate_size, top_k)), shared)


class GraniteHybridModel(GraniteMoeModel):
    """A Granite 4 model. In those with an H in their name, most layers are Mamba-2, and none has RoPE."""

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.config.position_embedding_type == "rope" else None

    def mixer(self, load: ModuleLoader, index: int) -> Module:
        if self.layer_type(index) != "linear_attention":
            return super().mixer(load, index)
        config, load = self.config, load / "mamba"
        heads, groups, bias = config.mamba_n_heads, config.mamba_n_groups, config.mamba_proj_bias
        inner = heads * config.mamba_d_head
        conv_size = inner + 2 * groups * config.mamba_d_state
        spec = ScanSpec(groups, False, *map(float, config.time_step_limit or ()))
        return Mamba2(
            load.linear(load.hidden_size, {"in_proj": inner + conv_size + heads}, bias),
            inner,
            CausalConv.load(load / "conv1d", conv_size, config.mamba_d_conv, config.mamba_conv_bias),
            Scan.load(load, spec, heads, config.mamba_d_state, config.mamba_d_head),
            load.unit_norm(inner // groups),
            load.parameter("norm.weight", inner),
            load.linear(inner, {"out_proj": load.hidden_size}, bias),
        )
