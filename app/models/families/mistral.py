"""The Mistral family: Mistral, Ministral 3 and Mixtral."""

from dataclasses import dataclass

import torch

from app.kernels.interface import Activations, RoutingSpec
from app.models.families.llama import LlamaModel
from app.models.layers.attention import Attention
from app.models.layers.batch import ForwardBatch
from app.models.layers.block import Module
from app.models.layers.loader import ModuleLoader
from app.models.layers.mlp import Experts, MixtureOfExperts, Router


class MistralModel(LlamaModel):
    """A Mistral model: Llama with the config's sliding window, if it has one, in every layer."""

    def sliding_window(self, index: int) -> int | None:
        window: int | None = self.config.sliding_window
        return window


class MixtralModel(MistralModel):
    """A Mixtral model: Mistral with a mixture of experts in every layer."""

    renames = ((r"\.block_sparse_moe\.", ".mlp."),)

    def mlp(self, load: ModuleLoader, index: int) -> Module:
        count, top_k = self.config.num_local_experts, self.config.num_experts_per_tok
        router = Router(load.router("gate", count, formerly="block_sparse_moe.gate"), RoutingSpec(top_k))
        return MixtureOfExperts(router, Experts(*load.experts(count, self.config.intermediate_size, top_k)))


@dataclass(frozen=True)
class _SharpenedAttention:
    """Attention whose queries grow with the logarithm of their position, in steps of `period` tokens."""

    plain: Attention
    beta: float
    period: int

    def __call__(
        self, x: Activations, batch: ForwardBatch, residual: Activations | None = None
    ) -> Activations:
        qkv = batch.linear(x, self.plain.qkv_proj)
        queries = batch.kernels.to_torch(qkv)[:, : self.plain.attend.spec.q_size]
        queries *= 1 + self.beta * torch.log1p((batch.positions // self.period).float())[:, None]
        return batch.linear(self.plain.attend(qkv, batch), self.plain.o_proj, residual)


class Ministral3Model(MistralModel):
    """A Ministral 3 or Devstral 2 model: Mistral whose attention sharpens in long contexts."""

    def attention(self, load: ModuleLoader, index: int) -> Module:
        plain = Attention.load(load, self.attention_spec(index), self.rope(index))
        rope = self.config.rope_parameters
        return _SharpenedAttention(
            plain, rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
        )
