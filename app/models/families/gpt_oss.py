"""gpt-oss."""

from dataclasses import replace

from app.kernels.interface import Activation, RoutingSpec
from app.models.families.llama import LlamaModel
from app.models.layers.attention import Attention
from app.models.layers.block import Module
from app.models.layers.loader import ModuleLoader
from app.models.layers.mlp import Experts, MixtureOfExperts, Router


class GptOssModel(LlamaModel):
    """A gpt-oss model: attention with sinks, and experts with biases and a clamped activation."""

    def attention(self, load: ModuleLoader, index: int) -> Module:
        spec = replace(
            self.attention_spec(index), sinks=load.constant("sinks", self.config.num_attention_heads)
        )
        return Attention.load(load, spec, self.rope(index), self.has_bias, self.has_bias)

    def mlp(self, load: ModuleLoader, index: int) -> Module:
        config = self.config
        count, top_k = config.num_local_experts, config.num_experts_per_tok
        weights = load.experts(count, config.intermediate_size, top_k, bias=True, transposed=True)
        activation = Activation(slope=float(config.swiglu_alpha), shift=1.0, limit=float(config.swiglu_limit))
        router = Router(load.router("router", count, bias=True), RoutingSpec(top_k))
        return MixtureOfExperts(router, Experts(*weights, activation))
