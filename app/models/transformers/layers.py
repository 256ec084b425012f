"""Replacements for a transformers model's linear layers, embedding and attention, which call our kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from app.kernels.interface import Kernels, KVCache, Span
from app.models.interface import Projection
from app.models.layers.batch import ForwardBatch
from app.models.tensors import MatrixSource
from app.models.transformers.weights import MatrixReaders

PAGED_ATTENTION = "roundhouse"  # the `attn_implementation` that our attention is registered under


class UnsupportedModel(Exception):
    """The reason why a model cannot be served exactly, as a clause such as "it has attention sinks"."""


class ForwardContext:
    """The current batch and KV caches, which the model's own code would not pass down to our layers."""

    batch: ForwardBatch  # set only during a forward pass
    kv_caches: Iterator[KVCache]  # each call of attention takes the next

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    @contextmanager
    def set_batch(
        self, spans: Sequence[Span], logits_indices: Sequence[int] = (), kv_caches: Sequence[KVCache] = ()
    ) -> Iterator[None]:
        self.batch, self.kv_caches = ForwardBatch(self.kernels, spans, logits_indices), iter(kv_caches)
        try:
            yield
        finally:
            del self.batch  # it would keep its adapters in memory


class KernelLinear(nn.Module):
    """A linear layer that runs on our kernels, with each row's adapter."""

    def __init__(self, context: ForwardContext, projection: Projection) -> None:
        super().__init__()
        self._context, self._projection = context, projection

    def forward(self, x: Tensor) -> Tensor:
        k, batch, rows = self._context.kernels, self._context.batch, x.flatten(0, -2)
        if len(rows) != batch.num_tokens:
            raise UnsupportedModel(
                "it has a linear layer without one row for each token, which adapters need"
            )
        return k.to_torch(batch.linear(k.from_torch(rows), self._projection.weight)).view(*x.shape[:-1], -1)


class KernelLMHead(KernelLinear):
    """An LM head that runs on our kernels. Its output is wider if an adapter in the batch adds tokens."""

    def forward(self, x: Tensor) -> Tensor:
        k = self._context.kernels
        logits = self._context.batch.logits(k.from_torch(x.flatten(0, -2)), self._projection)
        return torch.unflatten(k.to_torch(logits), 0, x.shape[:-1])


class KernelEmbedding(nn.Embedding):
    """A token embedding that runs on our kernels, with each row's adapter."""

    context: ForwardContext
    projection: Projection

    @classmethod
    def install(cls, module: Any, context: ForwardContext, projection: Projection) -> None:
        """Make this class a base of the module's own, which may do more than look up: Gemma's also scales."""
        own = type(module)
        module.__class__ = cls if own is nn.Embedding else type(own.__name__, (own, cls), {})
        module.context, module.projection = context, projection
        module.weight = nn.Parameter(torch.empty(0), requires_grad=False)  # some models read its dtype

    def forward(self, input: Tensor) -> Tensor:
        rows = self.context.batch.embed(self.projection, input.flatten().tolist())
        return self.context.kernels.to_torch(rows).view(*input.shape, -1)


def _paged_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    """Map `[1, num_heads, num_tokens, head_dim]`, after RoPE, to `[1, num_tokens, num_heads, head_dim]`."""
    context: ForwardContext = options["forward_context"]
    k = context.kernels
    qkv = torch.cat([each[0].transpose(0, 1) for each in (query, key, value)], dim=1).flatten(1)
    output = context.batch.attention(k.from_torch(qkv), next(context.kv_caches))
    return k.to_torch(output).view(1, context.batch.num_tokens, -1, query.shape[-1]), None


AttentionInterface.register(PAGED_ATTENTION, _paged_attention)


def replace_layers(
    model: Any, readers: MatrixReaders, source: MatrixSource, context: ForwardContext
) -> tuple[Projection, Projection, list[Projection]]:
    """Swap our layers into the model, and return its embedding, its LM head and its other linear layers."""
    kernels, names = context.kernels, {module: name for name, module in model.named_modules()}
    input_name, output_name = names[model.get_input_embeddings()], names[model.get_output_embeddings()]
    is_tied = readers[input_name] is readers[output_name]
    del names  # it would keep every weight in memory

    def load(name: str, linear_id: int = 0) -> Projection:
        module, role = model.get_submodule(name), "lm_head" if name == output_name else name
        transposed = isinstance(module, Conv1D)
        outputs, inputs = module.weight.shape[::-1] if transposed else module.weight.shape
        bias = None if getattr(module, "bias", None) is None else module.bias.to(torch.float32, copy=True)
        packed = kernels.load_weight([source.stored(role, inputs, readers.pop(name))], bias, linear_id)
        quantizer = source.quantizer(role, inputs)
        return Projection(name, packed, inputs, outputs, bias, linear_id, 0, transposed, quantizer)

    lm_head = load(output_name)
    embedding = replace(lm_head, name=input_name, bias=None) if is_tied else load(input_name)
    readers.pop(input_name, None)
    KernelEmbedding.install(model.get_input_embeddings(), context, embedding)
    model.set_output_embeddings(KernelLMHead(context, lm_head))
    projections: list[Projection] = []
    for name in list(readers):
        projections.append(load(name, linear_id=len(projections) + 1))
        model.set_submodule(name, KernelLinear(context, projections[-1]))

    # What stays in torch is copied, because it may be a view of the checkpoint's file.
    for parameter in model.parameters():
        parameter.data = parameter.to(kernels.device, kernels.activation_dtype, copy=True)
    for buffer in model.buffers():
        buffer.data = buffer.to(kernels.device, copy=True)
    return embedding, lm_head, projections
