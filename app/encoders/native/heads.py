"""The heads, which turn the hidden states of some sequences into an output for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from app.encoders.micro_batches import FloatArray, IntArray
from app.encoders.native.batch import EncoderBatch
from app.kernels.devices import upload
from app.kernels.interface import PackedWeight

POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
Layer = Callable[[Tensor], Tensor]


class Sequences(NamedTuple):
    """The sequences of a forward pass that one head reads."""

    hidden: Tensor  # [tokens, dim] in float32, of the whole pass
    starts: IntArray
    lengths: IntArray
    batch: EncoderBatch


@dataclass(frozen=True)
class Linear:
    """A linear layer and its activation."""

    weight: Tensor
    bias: Tensor | None = None
    activation: Layer | None = None

    def __call__(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.weight, self.bias)
        return self.activation(y) if self.activation else y


@dataclass(frozen=True)
class Norm:
    """A layer norm."""

    weight: Tensor
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


@dataclass(frozen=True, eq=False)
class PooledHead:
    """A head that pools each sequence into one vector, and then applies some layers to that."""

    modes: tuple[str, ...]  # their vectors are concatenated
    layers: tuple[Layer, ...] = ()
    prompt_length: int = 0  # leading tokens that pooling leaves out
    pad_id: int | None = None  # `lasttoken` takes the last token that is not this one

    def __call__(self, sequences: Sequences) -> Sequence[FloatArray]:
        x = torch.cat([self._pool(mode, sequences) for mode in self.modes], dim=1)
        for layer in self.layers:
            x = layer(x)
        return list(x.cpu().numpy())

    def _pool(self, mode: str, sequences: Sequences) -> Tensor:
        hidden, starts, lengths, batch = sequences
        skipped = np.minimum(self.prompt_length, lengths - 1)

        def indices(values: IntArray) -> Tensor:
            return upload(values, torch.long, hidden.device)

        if mode == "cls":
            return hidden.index_select(0, indices(starts + skipped))
        if mode == "lasttoken":
            ends = starts + lengths - 1
            for index, start in enumerate(starts):
                while ends[index] > start and batch.token_ids[ends[index]] == self.pad_id:
                    ends[index] -= 1
            return hidden.index_select(0, indices(ends))

        counts = lengths - skipped
        offsets = counts.cumsum() - counts
        positions = np.arange(counts.sum()) + np.repeat(skipped - offsets, counts)
        bags = indices(positions + np.repeat(starts, counts)), hidden, indices(offsets)
        if mode in ("max", "mean"):
            return F.embedding_bag(*bags, mode=mode)
        if mode == "weightedmean":
            weights = (positions + 1) / np.repeat(np.add.reduceat(positions + 1, offsets), counts)
        else:
            weights = np.repeat(counts**-0.5, counts)
        return F.embedding_bag(
            *bags, mode="sum", per_sample_weights=upload(weights, hidden.dtype, hidden.device)
        )


@dataclass(frozen=True, eq=False)
class SpladeHead:
    """SPLADE's head, which weighs each token of the vocabulary by its logits in a masked language model.

    A sequence's output is `[2, count]`: the ids whose weight is not zero, and their weights.
    """

    layers: tuple[Layer, ...]
    decoder: PackedWeight
    uses_sum: bool = False  # in place of the maximum over the sequence
    logarithms: int = 1

    def __call__(self, sequences: Sequences) -> Sequence[FloatArray]:
        k, outputs = sequences.batch.kernels, []
        for start, length in zip(sequences.starts, sequences.lengths, strict=True):
            x = sequences.hidden[start : start + length]
            for layer in self.layers:
                x = layer(x)
            inputs = k.from_torch(x.to(k.activation_dtype))
            logits = k.to_torch(k.linear(inputs, self.decoder, sequences.batch.metadata))
            weights = (logits if self.uses_sum else logits.amax(dim=0, keepdim=True)).float().relu_()
            for _ in range(self.logarithms):
                weights.log1p_()
            total = weights.sum(dim=0).cpu().numpy()
            outputs.append(np.stack([total.nonzero()[0], total[total != 0]]).astype(np.float32))
        return outputs
