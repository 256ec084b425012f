"""The Qwen family: Qwen2, Qwen2.5, Qwen3, Qwen3-MoE and Qwen3-VL."""

from dataclasses import dataclass
from typing import Any

from app.kernels.interface import Activations, RoutingSpec
from app.models.families.llama import LlamaModel
from app.models.layers.attention import Attention
from app.models.layers.batch import ForwardBatch
from app.models.layers.block import Module, Sublayer
from app.models.layers.loader import ModuleLoader
from app.models.layers.mlp import Experts, MixtureOfExperts, Router
from app.models.rope import Rope


class Qwen2Model(LlamaModel):
    """A Qwen2 or Qwen2.5 model, whose query, key and value projections always have biases."""

    def attention(self, load: ModuleLoader, index: int) -> Module:
        return Attention.load(load, self.attention_spec(index), self.rope(index), qkv_bias=True)


class Qwen3Model(LlamaModel):
    """A Qwen3 model, which applies an RMS norm to each query head and key head."""

    def attention(self, load: ModuleLoader, index: int) -> Module:
        spec, bias = self.attention_spec(index), self.has_bias
        return Attention.load(load, spec, self.rope(index), bias, bias, qk_norm=True)


@dataclass(frozen=True)
class DeepStack:
    """A sublayer that adds one level of the vision tower's features to the image tokens, if there is one."""

    level: int

    def __call__(self, x: Activations, batch: ForwardBatch) -> Activations:
        images = batch.images
        if images and images.features is not None and self.level < images.features.shape[1]:
            hidden_states = batch.kernels.to_torch(x)
            hidden_states[images.rows] += images.features[:, self.level].to(hidden_states)
        return x


class Qwen3VLModel(Qwen3Model):
    """The text model of Qwen3-VL, whose first layers each get more features of an image."""

    def layer(self, load: ModuleLoader, index: int) -> list[Sublayer]:
        return [*super().layer(load, index), DeepStack(index + 1)]

    def rope(self, index: int) -> Rope | None:
        return (rope := super().rope(index)) and rope.with_axes(self.config, default=[24, 20, 20])


class Qwen3MoeModel(Qwen3Model):
    """A Qwen3-MoE model."""

    def sliding_window(self, index: int) -> int | None:
        window: int | None = self.config.sliding_window
        return window

    def mlp(self, load: ModuleLoader, index: int) -> Module:
        return (
            qwen_mixture(load, self.config) if has_experts(self.config, index) else super().mlp(load, index)
        )


class Qwen3VLMoeModel(Qwen3VLModel, Qwen3MoeModel):
    """The text model of Qwen3-VL-MoE. Qwen's own checkpoints have its stacks of experts transposed."""

    def sliding_window(self, index: int) -> None:
        return None

    def mlp(self, load: ModuleLoader, index: int) -> Module:
        config, experts = self.config, f"{load.prefix}experts"
        inner, hidden = config.moe_intermediate_size, config.hidden_size
        load.tensors.transpose_if(f"{experts}.gate_up_proj", config.num_experts, hidden, 2 * inner)
        load.tensors.transpose_if(f"{experts}.down_proj", config.num_experts, inner, hidden)
        return super().mlp(load, index)


def has_experts(config: Any, index: int) -> bool:
    dense_layers, step = getattr(config, "mlp_only_layers", ()), getattr(config, "decoder_sparse_step", 1)
    return bool(getattr(config, "num_experts", 0)) and index not in dense_layers and (index + 1) % step == 0


def qwen_mixture(load: ModuleLoader, config: Any, shared: Module | None = None) -> MixtureOfExperts:
    count, top_k = config.num_experts, config.num_experts_per_tok
    router = Router(
        load.router("gate", count), RoutingSpec(top_k, normalize=getattr(config, "norm_topk_prob", True))
    )
    return MixtureOfExperts(
        router, Experts(*load.experts(count, config.moe_intermediate_size, top_k)), shared
    )
