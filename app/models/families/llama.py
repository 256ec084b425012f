"""The Llama family: Llama, with models that share its `model_type` such as SmolLM2, and SmolLM3."""

from dataclasses import replace

from app.kernels.interface import AttentionSpec
from app.models.checkpoint import attention_spec
from app.models.layers.attention import Attention
from app.models.layers.block import Module, Residual, Sublayer
from app.models.layers.loader import ModuleLoader
from app.models.layers.mlp import GatedMLP
from app.models.native import NativeDecoder
from app.models.rope import Rope


class LlamaModel(NativeDecoder):
    """A Llama model: attention and then an MLP, each after a norm. Most families change only a part of it."""

    def layer(self, load: ModuleLoader, index: int) -> list[Sublayer]:
        return [
            Residual(load.norm("input_layernorm"), self.mixer(load, index)),
            Residual(load.norm("post_attention_layernorm"), self.mlp(load / "mlp", index)),
        ]

    def mixer(self, load: ModuleLoader, index: int) -> Module:
        """Load the module of a layer that mixes tokens. In a hybrid model it may be recurrent."""
        return self.attention(load / "self_attn", index)

    def attention(self, load: ModuleLoader, index: int) -> Module:
        return Attention.load(
            load, self.attention_spec(index), self.rope(index), self.has_bias, self.has_bias
        )

    def mlp(self, load: ModuleLoader, index: int) -> Module:
        return GatedMLP.load(load, self.config.intermediate_size, getattr(self.config, "mlp_bias", False))

    def attention_spec(self, index: int) -> AttentionSpec:
        return replace(attention_spec(self.config), sliding_window=self.sliding_window(index))

    def sliding_window(self, index: int) -> int | None:
        return self.config.sliding_window if self.layer_type(index) == "sliding_attention" else None

    def rope(self, index: int) -> Rope | None:
        return Rope.from_config(self.config, attention_spec(self.config).head_dim)

    @property
    def has_bias(self) -> bool:
        return getattr(self.config, "attention_bias", False)


class SmolLM3Model(LlamaModel):
    """A SmolLM3 model: Llama without RoPE in some layers."""

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.config.no_rope_layers[index] else None
