"""The batch of an encoder's forward pass, which is its sequences concatenated without padding."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch

from app.encoders.micro_batches import IntArray
from app.encoders.runner import EncoderRow
from app.kernels.encoder import EncoderKernels
from app.kernels.interface import Activations, Span
from app.models.layers.batch import ForwardBatch, Parameter
from app.models.layers.loader import ModuleLoader


class LayerNorm(NamedTuple):
    """The parameters of a layer norm."""

    weight: Parameter
    bias: Parameter
    eps: float

    @classmethod
    def load(cls, load: ModuleLoader, name: str, has_bias: bool = True, size: int | None = None) -> Self:
        weight = load.parameter(f"{name}.weight", size or load.hidden_size)
        if has_bias:
            return cls(weight, load.parameter(f"{name}.bias", len(weight.saved)), load.eps)
        zeros = torch.zeros_like(weight.saved)
        return cls(weight, Parameter("", zeros, load.kernels.pack_vector(zeros)), load.eps)


class EncoderBatch(ForwardBatch):
    """A `ForwardBatch` of whole sequences, which can also apply a layer norm with each row's adapter."""

    kernels: EncoderKernels

    def __init__(self, kernels: EncoderKernels, rows: Sequence[EncoderRow]) -> None:
        super().__init__(kernels, [Span(0, len(row), (), row.lora) for row in rows], logits_indices=())
        self.rows = rows
        self.token_ids = list(chain.from_iterable(row.ids for row in rows))

    @property
    def type_ids(self) -> IntArray:
        return np.concatenate([row.type_ids or np.zeros(len(row), np.int64) for row in self.rows])

    def layer_norm(self, x: Activations, norm: LayerNorm) -> Activations:
        k, (weight, bias, eps) = self.kernels, norm
        y = k.layer_norm(x, weight.packed, bias.packed, eps)
        for lora, rows in self.corrections:
            if weight.name in lora.parameters or bias.name in lora.parameters:
                own_weight, own_bias = (k.pack_vector(each.adapted(lora)) for each in (weight, bias))
                y[rows] = k.layer_norm(x[rows], own_weight, own_bias, eps)
        return y
