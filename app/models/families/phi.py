"""Phi-3, Phi-3.5 and Phi-4."""

from app.models.families.mistral import MistralModel
from app.models.layers.attention import Attention
from app.models.layers.block import Module
from app.models.layers.loader import ModuleLoader
from app.models.layers.mlp import GatedMLP


class Phi3Model(MistralModel):
    """A Phi-3 or Phi-4 model: Mistral with its projections saved fused."""

    def attention(self, load: ModuleLoader, index: int) -> Module:
        spec = self.attention_spec(index)
        return Attention(
            load.linear(load.hidden_size, {"qkv_proj": spec.q_size + 2 * spec.kv_size}),
            load.attention(spec, self.rope(index)),
            load.linear(spec.q_size, {"o_proj": load.hidden_size}),
        )

    def mlp(self, load: ModuleLoader, index: int) -> Module:
        hidden, inner = load.hidden_size, self.config.intermediate_size
        return GatedMLP(
            load.linear(hidden, {"gate_up_proj": 2 * inner}), load.linear(inner, {"down_proj": hidden})
        )
