"""Qwen3-Next and Qwen3.5, dense or with experts. Most of their layers use the gated delta rule."""

from dataclasses import dataclass

from app.kernels.interface import SIGMOID, Activations, PackedWeight, ScanSpec
from app.models.families.llama import LlamaModel
from app.models.families.qwen import has_experts, qwen_mixture
from app.models.layers.batch import ForwardBatch, RMSNorm
from app.models.layers.block import Module
from app.models.layers.caches import PagedAttention
from app.models.layers.loader import ModuleLoader
from app.models.layers.mlp import GatedMLP
from app.models.layers.recurrent import CausalConv, Scan
from app.models.rope import Rope


@dataclass(frozen=True)
class GatedAttention:
    """Attention whose query projection also gives, after each head's query, a gate on that head's output."""

    qkv_proj: PackedWeight
    attend: PagedAttention
    o_proj: PackedWeight

    def __call__(
        self, x: Activations, batch: ForwardBatch, residual: Activations | None = None
    ) -> Activations:
        k, spec, projected = batch.kernels, self.attend.spec, batch.linear(x, self.qkv_proj)
        heads = projected[:, : 2 * spec.q_size].reshape(len(x), spec.num_heads, 2, spec.head_dim)
        y = self.attend(k.concat(heads[:, :, 0], projected[:, 2 * spec.q_size :]), batch)
        return batch.linear(k.glu(k.concat(heads[:, :, 1], y), SIGMOID), self.o_proj, residual)


@dataclass(frozen=True)
class GatedDeltaNet:
    """A linear attention layer under the gated delta rule."""

    in_proj_qkvz: PackedWeight
    in_proj_ba: PackedWeight
    # The projections' outputs fall into so many runs, each with its q, k, v and z, or its b and a.
    runs: int
    key_size: int  # of q and of k in a run
    conv: CausalConv
    scan: Scan
    norm: RMSNorm
    out_proj: PackedWeight

    def __call__(
        self, x: Activations, batch: ForwardBatch, residual: Activations | None = None
    ) -> Activations:
        k, rows, size = batch.kernels, len(x), self.key_size
        qkvz = batch.linear(x, self.in_proj_qkvz).reshape(rows, self.runs, -1)
        vz = qkvz[:, :, 2 * size :].reshape(rows, self.runs, 2, -1)
        ba = batch.linear(x, self.in_proj_ba).reshape(rows, self.runs, 2, -1)
        qkv = self.conv(k.concat(qkvz[:, :, :size], qkvz[:, :, size : 2 * size], vz[:, :, 0]), batch)
        y = batch.rms_norm(self.scan(qkv, k.concat(ba[:, :, 1], ba[:, :, 0]), batch), self.norm)
        return batch.linear(k.glu(k.concat(vz[:, :, 1], y)), self.out_proj, residual)


@dataclass(frozen=True)
class GatedSharedExpert:
    """An MLP whose whole output is scaled by the sigmoid of one number."""

    mlp: GatedMLP
    gate: PackedWeight

    def __call__(
        self, x: Activations, batch: ForwardBatch, residual: Activations | None = None
    ) -> Activations:
        k, logit = batch.kernels, batch.linear(x, self.gate)
        sigmoid = k.glu(k.concat(logit, logit * 0 + 1), SIGMOID)
        return k.weighted_sum(self.mlp(x, batch), sigmoid, residual)


class Qwen35Model(LlamaModel):
    """A Qwen3.5 model."""

    norm_offset = 1.0

    def mixer(self, load: ModuleLoader, index: int) -> Module:
        if self.layer_type(index) != "linear_attention":
            return super().mixer(load, index)
        return self.linear_attention(load / "linear_attn")

    def attention(self, load: ModuleLoader, index: int) -> Module:
        spec = self.attention_spec(index)
        sizes = {"q_proj": 2 * spec.q_size, "k_proj": spec.kv_size, "v_proj": spec.kv_size}
        return GatedAttention(
            load.linear(load.hidden_size, sizes, self.has_bias),
            load.attention(spec, self.rope(index), load.qk_norm("q_norm", "k_norm", spec.head_dim)),
            load.linear(spec.q_size, {"o_proj": load.hidden_size}, self.has_bias),
        )

    def rope(self, index: int) -> Rope | None:
        return (rope := super().rope(index)) and rope.with_axes(self.config, default=[11, 11, 10])

    def linear_attention(self, load: ModuleLoader) -> Module:
        config = self.config
        key_heads, key_dim = config.linear_num_key_heads, config.linear_key_head_dim
        heads, value_dim = config.linear_num_value_heads, config.linear_value_head_dim
        qkv_size, value_size = 2 * key_heads * key_dim + heads * value_dim, heads * value_dim
        qkvz, ba, runs = self.input_projections(qkv_size, value_size, heads)
        return GatedDeltaNet(
            load.linear(load.hidden_size, qkvz),
            load.linear(load.hidden_size, ba),
            runs,
            key_heads * key_dim // runs,
            CausalConv.load(load / "conv1d", qkv_size, config.linear_conv_kernel_dim, bias=False),
            Scan.load(load, ScanSpec(key_heads, delta_rule=True), heads, key_dim, value_dim),
            load.norm("norm", value_dim, offset=0.0),
            load.linear(value_size, {"out_proj": load.hidden_size}),
        )

    def input_projections(
        self, qkv_size: int, z_size: int, heads: int
    ) -> tuple[dict[str, int], dict[str, int], int]:
        """Return the names and sizes of the layers in each fused projection, and `GatedDeltaNet.runs`."""
        return {"in_proj_qkv": qkv_size, "in_proj_z": z_size}, {"in_proj_b": heads, "in_proj_a": heads}, 1

    def mlp(self, load: ModuleLoader, index: int) -> Module:
        if not has_experts(self.config, index):
            return super().mlp(load, index)
        mlp = GatedMLP.load(load / "shared_expert", self.config.shared_expert_intermediate_size)
        shared = GatedSharedExpert(mlp, load.linear(load.hidden_size, {"shared_expert_gate": 1}))
        return qwen_mixture(load, self.config, shared)


class Qwen3NextModel(Qwen35Model):
    """A Qwen3-Next model, whose input projections are saved fused, with a run for each key head."""

    def input_projections(
        self, qkv_size: int, z_size: int, heads: int
    ) -> tuple[dict[str, int], dict[str, int], int]:
        return (
            {"in_proj_qkvz": qkv_size + z_size},
            {"in_proj_ba": 2 * heads},
            self.config.linear_num_key_heads,
        )
