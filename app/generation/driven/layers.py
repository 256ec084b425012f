"""Stand-ins for a transformers model's linear layers, embedding and attention, which call our kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from app.generation.decoder import Projection
from app.generation.driven.model import Inexact
from app.kernels.interface import Kernels, KvCache, Matrix, Plan, Span

PAGED = "roundhouse"  # our attention, as transformers knows it


class Step:
    """What the stand-ins must know of the batch, and the model's own code would not hand down to them."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.plan: Plan = None
        self.rows = 0
        self.caches: Iterator[KvCache] = iter(())  # each call of attention takes the next

    @contextmanager
    def over(self, spans: Sequence[Span], caches: Sequence[KvCache] = ()) -> Iterator[None]:
        self.plan = self.kernels.plan(spans)
        self.rows = sum(span.length for span in spans)
        self.caches = iter(caches)
        try:
            yield
        finally:
            self.plan = None  # it would keep the batch's adapters in memory


class Linear(nn.Module):
    def __init__(self, step: Step, weight: Tensor, bias: Tensor | None, site: int = 0) -> None:
        super().__init__()
        self.matrix = step.kernels.matrix(weight, bias, site)
        self._step, self._site, self._outputs = step, site, len(weight)

    def forward(self, x: Tensor) -> Tensor:
        k, rows = self._step.kernels, x.flatten(0, -2)
        if self._site and len(rows) != self._step.rows:
            raise Inexact("it has a linear layer without one row for each token, which adapters need")
        if not len(rows):
            return x.new_empty(*x.shape[:-1], self._outputs)
        y = k.linear(k.from_torch(rows), self.matrix, self._step.plan)
        return k.to_torch(y).view(*x.shape[:-1], -1)


class Embedding(nn.Embedding):
    kernels: Kernels
    table: Matrix

    @classmethod
    def take_over(cls, module: Any, kernels: Kernels, table: Matrix) -> None:
        """Slip in beneath the module's own class, which may do more than look up: Gemma's also scales."""
        own = type(module)
        module.__class__ = cls if own is nn.Embedding else type(own.__name__, (own, cls), {})
        module.kernels, module.table = kernels, table
        module.weight = nn.Parameter(torch.empty(0), requires_grad=False)  # some ask it for its type

    def forward(self, input: Tensor) -> Tensor:
        rows = self.kernels.embed(self.table, input.flatten().tolist())
        return self.kernels.to_torch(rows).view(*input.shape, -1)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, step: Step, **__: Any
) -> tuple[Tensor, None]:
    """From `[1, heads, rows, head_dim]`, already rotated, to `[1, rows, heads, head_dim]`."""
    k = step.kernels
    qkv = torch.cat([each[0].transpose(0, 1) for each in (query, key, value)], dim=1).flatten(1)
    output = k.attend(k.from_torch(qkv), next(step.caches), step.plan)
    return k.to_torch(output).view(1, step.rows, -1, query.shape[-1]), None


AttentionInterface.register(PAGED, _attend)


def move_onto_kernels(model: Any, step: Step) -> dict[str, Projection]:
    """Put the stand-ins in place, and return the linear layers that an adapter may target."""
    kernels = step.kernels
    _move_vocabulary(model, step)
    projections: dict[str, Projection] = {}
    # Not their subclasses, which compute something else.
    for name in [name for name, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)]:
        module, site = model.get_submodule(name), len(projections) + 1
        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        projections[name] = Projection(site, column=0, inputs=weight.shape[1], outputs=len(weight))
        model.set_submodule(name, Linear(step, weight, module.bias, site))

    # What stays with torch is copied, as it may be a view of the checkpoint's file.
    for parameter in model.parameters():
        parameter.data = parameter.to(kernels.device, kernels.dtype, copy=True)
    for buffer in model.buffers():
        buffer.data = buffer.to(kernels.device, copy=True)
    return projections


def _move_vocabulary(model: Any, step: Step) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    stand_in = Linear(step, head.weight, head.bias)
    tied = embedding.weight.data_ptr() == head.weight.data_ptr()
    table = stand_in.matrix if tied else step.kernels.matrix(embedding.weight)
    Embedding.take_over(embedding, step.kernels, table)
    model.set_output_embeddings(stand_in)
