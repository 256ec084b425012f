"""Stand-ins for a transformers model's linear layers, embedding and attention, which call our kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from app.kernels.interface import Kernels, KvCache, Span
from app.models import layers as batch
from app.models.interface import Projection
from app.models.transformers.loading import Inexact

PAGED = "roundhouse"  # our attention, as transformers knows it


class Step:
    """What the stand-ins must know of the batch, and the model's own code would not hand down to them."""

    batch: batch.Batch  # during a step

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.caches: Iterator[KvCache] = iter(())  # each call of attention takes the next

    @contextmanager
    def over(
        self, spans: Sequence[Span], wanted: Sequence[int] = (), caches: Sequence[KvCache] = ()
    ) -> Iterator[None]:
        self.batch = batch.Batch(self.kernels, spans, wanted)
        self.caches = iter(caches)
        try:
            yield
        finally:
            del self.batch  # it would keep its adapters in memory


class Linear(nn.Module):
    def __init__(self, step: Step, projection: Projection) -> None:
        super().__init__()
        self._step, self._layer = step, batch.Linear(projection.matrix, projection.site)

    def forward(self, x: Tensor) -> Tensor:
        k, rows = self._step.kernels, x.flatten(0, -2)
        if len(rows) != self._step.batch.rows:
            raise Inexact("it has a linear layer without one row for each token, which adapters need")
        y = self._step.batch.linear(k.from_torch(rows), self._layer)
        return k.to_torch(y).view(*x.shape[:-1], -1)


class Head(nn.Module):
    def __init__(self, step: Step, head: Projection) -> None:
        super().__init__()
        self._step, self._head = step, head

    def forward(self, x: Tensor) -> Tensor:
        k = self._step.kernels
        logits = self._step.batch.logits(k.from_torch(x.flatten(0, -2)), self._head)
        return torch.unflatten(k.to_torch(logits), 0, x.shape[:-1])


class Embedding(nn.Embedding):
    step: Step
    table: Projection

    @classmethod
    def take_over(cls, module: Any, step: Step, table: Projection) -> None:
        """Slip in beneath the module's own class, which may do more than look up: Gemma's also scales."""
        own = type(module)
        module.__class__ = cls if own is nn.Embedding else type(own.__name__, (own, cls), {})
        module.step, module.table = step, table
        module.weight = nn.Parameter(torch.empty(0), requires_grad=False)  # some ask it for its type

    def forward(self, input: Tensor) -> Tensor:
        rows = self.step.batch.embed(self.table, input.flatten().tolist())
        return self.step.kernels.to_torch(rows).view(*input.shape, -1)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, step: Step, **__: Any
) -> tuple[Tensor, None]:
    """From `[1, heads, rows, head_dim]`, already rotated, to `[1, rows, heads, head_dim]`."""
    k = step.kernels
    qkv = torch.cat([each[0].transpose(0, 1) for each in (query, key, value)], dim=1).flatten(1)
    output = step.batch.attend(k.from_torch(qkv), next(step.caches))
    return k.to_torch(output).view(1, step.batch.rows, -1, query.shape[-1]), None


AttentionInterface.register(PAGED, _attend)


def move_onto_kernels(model: Any, step: Step) -> tuple[Projection, Projection, list[Projection]]:
    """Put the stand-ins in place. Return the embedding, the head and the other linear layers."""
    kernels = step.kernels
    embedding, head = _move_vocabulary(model, step)
    projections: list[Projection] = []
    # Not their subclasses, which compute something else.
    for name in [name for name, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)]:
        projections.append(_project(name, model.get_submodule(name), kernels, site=len(projections) + 1))
        model.set_submodule(name, Linear(step, projections[-1]))

    # What stays with torch is copied, as it may be a view of the checkpoint's file.
    for parameter in model.parameters():
        parameter.data = parameter.to(kernels.device, kernels.dtype, copy=True)
    for buffer in model.buffers():
        buffer.data = buffer.to(kernels.device, copy=True)
    return embedding, head, projections


def _move_vocabulary(model: Any, step: Step) -> tuple[Projection, Projection]:
    names = {module: name for name, module in model.named_modules()}
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    head = _project(names[outputs], outputs, step.kernels)
    if inputs.weight.data_ptr() == outputs.weight.data_ptr():
        embedding = replace(head, name=names[inputs], bias=None)
    else:
        embedding = _project(names[inputs], inputs, step.kernels)
    Embedding.take_over(inputs, step, embedding)
    model.set_output_embeddings(Head(step, head))
    return embedding, head


def _project(name: str, module: Any, kernels: Kernels, site: int = 0) -> Projection:
    transposed = isinstance(module, Conv1D)
    weight = module.weight.T if transposed else module.weight
    bias = None if getattr(module, "bias", None) is None else module.bias.to(torch.float32, copy=True)
    matrix = kernels.matrix(weight, bias, site)
    return Projection(name, matrix, weight.shape[1], len(weight), bias, site, transposed=transposed)
