"""Gemma 3."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from app.kernels.interface import GELU_TANH, Activations, AttentionSpec
from app.models import rope
from app.models.families.qwen import Qwen3Model
from app.models.layers.batch import ForwardBatch
from app.models.layers.block import Module, Residual, Sublayer
from app.models.layers.loader import ModuleLoader
from app.models.layers.mlp import GatedMLP
from app.models.rope import Rope


class Gemma3Model(Qwen3Model):
    """A Gemma 3 model. Each module has a norm after it too, and most layers have a sliding window."""

    norm_offset = 1.0

    @classmethod
    def supports(cls, config: Any) -> bool:
        is_causal = config.use_bidirectional_attention in (None, False, "vision")
        return is_causal and config.hidden_activation == "gelu_pytorch_tanh" and rope.is_static(config)

    def layer(self, load: ModuleLoader, index: int) -> list[Sublayer]:
        attention, mlp = self.attention(load / "self_attn", index), self.mlp(load / "mlp", index)
        return [
            Residual(load.norm("input_layernorm"), attention, load.norm("post_attention_layernorm")),
            Residual(load.norm("pre_feedforward_layernorm"), mlp, load.norm("post_feedforward_layernorm")),
        ]

    def mlp(self, load: ModuleLoader, index: int) -> Module:
        return GatedMLP.load(load, self.config.intermediate_size, activation=GELU_TANH)

    def attention_spec(self, index: int) -> AttentionSpec:
        return replace(super().attention_spec(index), scale=self.config.query_pre_attn_scalar**-0.5)

    def rope(self, index: int) -> Rope | None:
        return Rope.from_config(self.config, self.attention_spec(index).head_dim, self.layer_type(index))

    def embed(self, token_ids: Sequence[int], batch: ForwardBatch) -> Activations:
        return super().embed(token_ids, batch) * self.config.hidden_size**0.5

    def logits(self, hidden_states: Activations, batch: ForwardBatch) -> Activations:
        logits = super().logits(hidden_states, batch)
        if cap := self.config.final_logit_softcapping:
            self.kernels.to_torch(logits).div_(cap).tanh_().mul_(cap)
        return logits
