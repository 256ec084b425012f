"""DeepSeek-V4: compressed attention, hyper-connections, and experts that in the first layers are fixed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from app.kernels.compressed import MAX_HEAD_DIM, CompressedKernels, StreamGates
from app.kernels.compressed_selection import HeadSizes, compressed_kernels_for
from app.kernels.devices import upload
from app.kernels.interface import Activation, Activations, AttentionSpec, PackedWeight
from app.models.layers.batch import ForwardBatch, RMSNorm
from app.models.layers.block import Module, Sublayer
from app.models.layers.caches import PagedAttention
from app.models.layers.compression import CompressedAttention, Compressor, Indexer, TrailingRope
from app.models.layers.hyper_connections import HyperHead, HyperResidual, streams_with_hooks
from app.models.layers.loader import ModuleLoader
from app.models.layers.mlp import Experts, GatedMLP, MixtureOfExperts
from app.models.native import PER_LAYER_INPUTS, NativeDecoder
from app.models.rope import Rope
from app.models.steering import Hooks

_ID_BYTES = 8  # a token's id reaches the layers as these, because activations of any type hold a byte exactly
# From the names in DeepSeek's checkpoints to those of transformers' modules.
_RENAMES = (
    (r"(?<!_hc)\.scale$", ".weight_scale"),
    (r"^(model\.)?embed\.", "model.embed_tokens."),
    (r"^head\.", "lm_head."),
    (r"^(?=hc_head)", "model."),
    (r"\.hc_head_", ".hc_head.hc_"),
    (r"\.hc_(attn|ffn)_", r".\1_hc."),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.ffn\.", ".mlp."),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
    (r"\.shared_experts\.w1\.", ".shared_experts.gate_proj."),
    (r"\.shared_experts\.w2\.", ".shared_experts.down_proj."),
    (r"\.shared_experts\.w3\.", ".shared_experts.up_proj."),
    (r"\.attn\.", ".self_attn."),
    (r"\.self_attn\.indexer\.(compressor\.)?", ".self_attn.compressor.indexer."),
    (r"\.indexer\.weights_proj\.", ".indexer.scorer.weights_proj."),
    (r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.", r".\1_proj."),
    (r"\.(self_attn|compressor|indexer)\.norm\.", r".\1.kv_norm."),
    (r"\.q_norm\.", ".q_a_norm."),
    (r"\.attn_sink$", ".sinks"),
    (r"\.ape$", ".position_bias"),
)


@dataclass(frozen=True)
class SharedVectorAttention:
    """Attention in which one vector is the key and the value of all heads.

    The values are thus rotated too, so the output is rotated back. It is then projected in groups of heads.
    """

    in_proj: PackedWeight  # gives the queries' latent, and then that vector
    q_a_norm: RMSNorm
    q_b_proj: PackedWeight
    q_norm: RMSNorm
    kv_norm: RMSNorm
    rope: TrailingRope
    attend: PagedAttention | CompressedAttention
    o_a_proj: list[PackedWeight]  # for each group
    o_b_proj: PackedWeight

    def __call__(
        self, x: Activations, batch: ForwardBatch, residual: Activations | None = None
    ) -> Activations:
        k, dim, projected = batch.kernels, len(self.kv_norm.weight.saved), batch.linear(x, self.in_proj)
        latent = batch.rms_norm(k.concat(projected[:, :-dim]), self.q_a_norm)
        q = self.rope(batch.rms_norm(batch.linear(latent, self.q_b_proj), self.q_norm), dim, batch)
        kv = self.rope(batch.rms_norm(k.concat(projected[:, -dim:]), self.kv_norm), dim, batch)
        if isinstance(self.attend, CompressedAttention):
            y = self.attend(q, kv[:, 0], x, latent, batch)
        else:
            y = self.attend(
                k.from_torch(torch.cat([q, *[kv] * self.attend.spec.kv_parts], dim=1).flatten(1)), batch
            )
        groups = self.rope(y, dim, batch, undo=True).flatten(1).chunk(len(self.o_a_proj), dim=1)
        parts = map(batch.linear, map(k.from_torch, groups), self.o_a_proj)
        return batch.linear(k.concat(*parts), self.o_b_proj, residual)


@dataclass(frozen=True)
class SqrtSoftplusRouter:
    """A router that weights experts by the root of a softplus. With a `table`, the token chooses them."""

    weight: PackedWeight
    top_k: int
    scale: float
    score_bias: Tensor | None = None
    table: Tensor | None = None  # [vocab_size, top_k]

    def __call__(self, x: Activations, batch: ForwardBatch) -> tuple[Activations, Activations]:
        k = batch.kernels
        # Unlike torch's softplus, this rounds a value alike wherever it lies in the batch.
        scores = F.logsigmoid(-k.to_torch(batch.linear(x, self.weight)).float()).neg_().sqrt_()
        if self.table is not None:
            id_bytes = k.to_torch(batch.shared[PER_LAYER_INPUTS]).to(torch.uint8).contiguous()
            ids = self.table[id_bytes.view(torch.long)[:, 0]]
        else:
            assert self.score_bias is not None
            ids = (scores + self.score_bias).topk(self.top_k).indices
        weights = scores.gather(1, ids)
        return k.from_torch(ids), k.from_torch(weights / (weights.sum(1, keepdim=True) + 1e-20) * self.scale)


class DeepseekV4Model(NativeDecoder):
    """A DeepSeek-V4 model. Between its layers, a row has `hc_mult` streams of the hidden size."""

    renames = _RENAMES

    @classmethod
    def supports(cls, config: Any) -> bool:
        fits = max(config.head_dim, config.index_head_dim) <= MAX_HEAD_DIM
        return super().supports(config) and fits and config.scoring_func == "sqrtsoftplus"

    @property
    def fits_cuda_graphs(self) -> bool:
        return self._compressed.fits_cuda_graphs

    @property
    def residual_size(self) -> int:
        return int(self.config.hc_mult * self.config.hidden_size)

    @property
    def per_layer_inputs_size(self) -> int:
        return _ID_BYTES

    @property
    def can_add_tokens(self) -> bool:
        return "hash_moe" not in self.config.mlp_layer_types

    @cached_property
    def _compressed(self) -> CompressedKernels:
        config = self.config
        sizes = HeadSizes(
            config.num_attention_heads, config.head_dim, config.index_n_heads, config.index_head_dim
        )
        return compressed_kernels_for(self.kernels, sizes)

    def embed(self, token_ids: Sequence[int], batch: ForwardBatch) -> Activations:
        return self.kernels.concat(*[super().embed(token_ids, batch)] * self.config.hc_mult)

    def share_tokens(self, token_ids: Sequence[int], batch: ForwardBatch) -> None:
        k, id_bytes = self.kernels, np.array(token_ids, np.int64)[:, None].view(np.uint8)
        batch.shared[PER_LAYER_INPUTS] = k.from_torch(upload(id_bytes, k.activation_dtype, k.device))

    def layer(self, load: ModuleLoader, index: int) -> list[Sublayer]:
        def around(module: Module, gates: str, norm: str) -> Sublayer:
            return HyperResidual(self._compressed, self._gates(load / gates), load.norm(norm), module)

        return [
            around(self._attention(load / "self_attn", index), "attn_hc", "input_layernorm"),
            around(self._mixture(load / "mlp", index), "ffn_hc", "post_attention_layernorm"),
        ]

    def merge_streams(self, load: ModuleLoader) -> Sublayer:
        return HyperHead(self._compressed, self._gates(load / "hc_head", only_reads=True))

    def with_hooks(self, layer: list[Sublayer], index: int, hooks: Hooks) -> list[Sublayer]:
        return streams_with_hooks(layer, index, hooks)

    def _gates(self, load: ModuleLoader, only_reads: bool = False) -> StreamGates:
        config, count = self.config, self.config.hc_mult
        prefix, sizes = ("hc_", [count]) if only_reads else ("", [count, count, count * count])
        scales = zip(load.constant(f"{prefix}scale", len(sizes)), sizes, strict=True)
        return StreamGates(
            load.constant(f"{prefix}fn", sum(sizes), count * load.hidden_size),
            torch.cat([scale.expand(size) for scale, size in scales]),
            load.constant(f"{prefix}base", sum(sizes)),
            count,
            config.hc_sinkhorn_iters,
            float(config.hc_eps),
            load.eps,
        )

    def _attention(self, load: ModuleLoader, index: int) -> Module:
        config, kind, groups = self.config, self.layer_type(index), self.config.o_groups
        heads, dim, rank = config.num_attention_heads, config.head_dim, config.q_lora_rank
        sinks, ratio = load.constant("sinks", heads), config.compress_rates.get(kind)
        rope = TrailingRope.of(
            Rope.from_config(config, dim, "compress" if ratio else "main"), self.kernels.device
        )
        attend: PagedAttention | CompressedAttention
        if ratio:
            is_sparse, own = kind == "compressed_sparse_attention", load / "compressor"
            attend = CompressedAttention(
                Compressor.load(own, self._compressed, dim, ratio, is_sparse, rope),
                self._indexer(own / "indexer", ratio, rope) if is_sparse else None,
                load.state(config.sliding_window, dim),
                sinks,
            )
        else:
            spec = AttentionSpec(heads, 1, dim, sliding_window=config.sliding_window, sinks=sinks)
            attend = load.attention(replace(spec, values_are_keys=self.kernels.shares_kv), None)
        return SharedVectorAttention(
            load.linear(load.hidden_size, {"q_a_proj": rank, "kv_proj": dim}),
            load.norm("q_a_norm", rank),
            load.linear(rank, {"q_b_proj": heads * dim}),
            load.unit_norm(dim),
            load.norm("kv_norm", dim),
            rope,
            attend,
            load.grouped_projection("o_a_proj", groups, heads * dim // groups, config.o_lora_rank),
            load.linear(groups * config.o_lora_rank, {"o_b_proj": load.hidden_size}),
        )

    def _indexer(self, load: ModuleLoader, ratio: int, rope: TrailingRope) -> Indexer:
        config, heads, dim = self.config, self.config.index_n_heads, self.config.index_head_dim
        return Indexer(
            Compressor.load(load, self._compressed, dim, ratio, True, rope),
            load.linear(config.q_lora_rank, {"q_b_proj": heads * dim}),
            load.linear(load.hidden_size, {"scorer.weights_proj": heads}),
            rope,
            config.index_topk,
        )

    def _mixture(self, load: ModuleLoader, index: int) -> Module:
        config, activation = self.config, Activation(limit=float(self.config.swiglu_limit))
        count, top_k, size = config.n_routed_experts, config.num_experts_per_tok, config.moe_intermediate_size
        if config.mlp_layer_types[index : index + 1] == ["hash_moe"]:
            choice = {"table": load.indices("gate.tid2eid", count, self.vocab_size, top_k)}
        else:
            choice = {"score_bias": load.constant("gate.e_score_correction_bias", count)}
        return MixtureOfExperts(
            SqrtSoftplusRouter(load.router("gate", count), top_k, config.routed_scaling_factor, **choice),
            Experts(*load.experts(count, size, top_k), activation),
            GatedMLP.load(load / "shared_experts", size, config.mlp_bias, activation),
        )
