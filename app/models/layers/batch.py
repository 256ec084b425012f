"""A forward pass's batch, whose operations compute each row with that row's adapter.

Every layer first runs on the kernels for the whole batch. If an adapter is more than plain LoRA, its rows are
then corrected in place, so it neither slows down the other rows nor changes their arithmetic.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from app.kernels.interface import (
    NO_OVERRIDES,
    Activations,
    BatchMetadata,
    Kernels,
    KVCache,
    PackedVector,
    PackedWeight,
    Span,
    TokenOverrides,
    lora_segments,
)
from app.models.interface import ImageBatch, Projection
from app.models.lora_weights import Correction, LoRAWeights


class Parameter(NamedTuple):
    """A vector that an adapter may replace, such as a norm's weight."""

    name: str
    saved: Tensor  # as the checkpoint has it
    packed: PackedVector
    offset: float = 0.0  # is added to the saved values

    def adapted(self, lora: LoRAWeights) -> Tensor:
        return lora.parameters.get(self.name, self.saved).float() + self.offset


class RMSNorm(NamedTuple):
    """The parameters of an RMS norm."""

    weight: Parameter
    eps: float


class QKNorm(NamedTuple):
    """The weights of the RMS norms of each query head and each key head."""

    query: Parameter
    key: Parameter
    packed: PackedVector  # both

    @classmethod
    def of(cls, query: Parameter, key: Parameter, kernels: Kernels) -> Self:
        both = torch.stack([kernels.to_torch(query.packed), kernels.to_torch(key.packed)])
        return cls(query, key, kernels.pack_vector(both))


class ForwardBatch:
    """The batch of one forward pass, with a method that runs each kind of layer on it.

    Given `metadata` and no spans, it stands for any batch that needs no corrections.
    """

    def __init__(
        self,
        kernels: Kernels,
        spans: Sequence[Span],
        logits_indices: Sequence[int],
        metadata: BatchMetadata | None = None,
        images: ImageBatch | None = None,
    ) -> None:
        if images and images.last_keys is not None:
            images = images._replace(last_keys=images.last_keys.to(kernels.device))
        self.images = images
        self.kernels, self.spans, self._logits_indices = kernels, spans, logits_indices
        # The kernels get only the packed A and B matrices of each span's `LoRAWeights`.
        self.metadata = metadata or kernels.build_metadata(
            [replace(span, lora=span.lora and span.lora.packed_lora) for span in spans]
        )
        self.num_tokens = sum(span.length for span in spans)
        self.corrections: list[tuple[LoRAWeights, slice]] = [
            (lora, slice(start, end)) for lora, start, end in lora_segments(spans) if lora.needs_corrections
        ]
        self.shared: dict[Hashable, Activations] = {}  # what one layer leaves for later ones
        self._by_linear_id: dict[int, list[tuple[list[Correction], slice]]] = {}
        for lora, rows in self.corrections:
            for linear_id, corrections in lora.corrections.items():
                self._by_linear_id.setdefault(linear_id, []).append((corrections, rows))

    @property
    def is_steered(self) -> bool:
        """Whether any row is steered. Only then do a decoder's hooks run."""
        return self.metadata.steering is not None

    @property
    def positions(self) -> Tensor:
        """Each row's position in its sequence."""
        return self.kernels.to_torch(self.metadata.positions)

    def run(
        self, sublayers: Sequence[Callable[[Activations, Self], Activations]], x: Activations
    ) -> Activations:
        for sublayer in sublayers:
            x = sublayer(x, self)
        return x

    def of_logits_rows(self) -> "ForwardBatch":
        """Return the batch of only the rows at `logits_indices`, for layers that treat each row alone."""
        ends = accumulate((span.length for span in self.spans), initial=0)
        counts = [
            end - start for start, end in pairwise(bisect_left(self._logits_indices, row) for row in ends)
        ]
        kept = zip(self.spans, counts, strict=True)
        spans = [replace(span, length=count, state_slots=()) for span, count in kept if count]
        return ForwardBatch(self.kernels, spans, range(len(self._logits_indices)))

    def embed(self, embedding: Projection, token_ids: Sequence[int]) -> Activations:
        k = self.kernels
        corrections = [(lora.embedding, rows) for lora, rows in self.corrections if lora.embedding]
        if not corrections:
            return k.embed(embedding.weight, token_ids)
        # Tokens that an adapter has added get their rows from its correction.
        x = k.embed(embedding.weight, [min(token, embedding.out_features - 1) for token in token_ids])
        for correction, rows in corrections:
            self._correct_embedding(correction, token_ids[rows], k.to_torch(x)[rows])
        return x

    def with_images(self, x: Activations) -> Activations:
        """Put the vision tower's output in the place of the image tokens' embeddings."""
        if self.images and self.images.features is not None:
            hidden_states = self.kernels.to_torch(x)
            hidden_states[self.images.rows] = self.images.features[:, 0].to(hidden_states)
        return x

    def rms_norm(self, x: Activations, norm: RMSNorm) -> Activations:
        """Apply an RMS norm to each row, or to each of its heads if the norm is narrower."""
        k, weight = self.kernels, norm.weight

        def apply(rows: Activations, packed: PackedVector) -> Activations:
            return k.rms_norm(rows.reshape(-1, len(packed)), packed, norm.eps).reshape(rows.shape)

        y = apply(x, weight.packed)
        for lora, rows in self.corrections:
            if weight.name in lora.parameters:
                y[rows] = apply(x[rows], k.pack_vector(weight.adapted(lora)))
        return y

    def scale(self, x: Activations, weight: Parameter) -> Activations:
        """Return `x * weight`."""
        y = x * weight.packed
        for lora, rows in self.corrections:
            if weight.name in lora.parameters:
                y[rows] = x[rows] * self.kernels.pack_vector(weight.adapted(lora))
        return y

    def linear(
        self, x: Activations, weight: PackedWeight, residual: Activations | None = None
    ) -> Activations:
        """Apply a linear layer with each row's adapter. Given a `residual`, add to that in place."""
        k = self.kernels
        if not (corrected := self._by_linear_id.get(weight.linear_id)):
            return k.linear(x, weight, self.metadata, residual)

        saved_residuals = []  # a correction must see the layer's output alone
        if residual is not None:
            for _, rows in corrected:
                saved_residuals.append((k.to_torch(residual)[rows].clone(), rows))
                residual[rows] = 0
        y = k.linear(x, weight, self.metadata, residual)
        for corrections, rows in corrected:
            for correction in corrections:
                self._correct_linear(correction, x[rows], k.to_torch(y)[rows])
        for saved, rows in saved_residuals:
            k.to_torch(y)[rows] += saved
        return y

    def attention(
        self,
        qkv: Activations,
        kv_cache: KVCache,
        qk_norm: QKNorm | None = None,
        overrides: TokenOverrides = NO_OVERRIDES,
    ) -> Activations:
        """Run paged attention. Rows whose adapter replaces a weight of `qk_norm` are run again."""
        k = self.kernels
        if qk_norm is None:
            return k.attention(qkv, kv_cache, self.metadata, None, overrides)
        reruns = [
            (rows, k.to_torch(qkv)[rows].clone(), [qk_norm.query.adapted(lora), qk_norm.key.adapted(lora)])
            for lora, rows in self.corrections
            if qk_norm.query.name in lora.parameters or qk_norm.key.name in lora.parameters
        ]
        y = k.attention(qkv, kv_cache, self.metadata, qk_norm.packed, overrides)
        for rows, inputs, norms in reruns:
            ends = zip(self.spans, accumulate(span.length for span in self.spans), strict=True)
            spans = [replace(span, lora=None) for span, end in ends if rows.start < end <= rows.stop]
            packed, metadata = k.pack_vector(torch.stack(norms)), k.build_metadata(spans)
            y[rows] = k.attention(k.from_torch(inputs), kv_cache, metadata, packed, overrides.of_rows(rows))
        return y

    def logits(self, x: Activations, lm_head: Projection) -> Activations:
        """Apply the LM head to `x`, which holds only the rows at `logits_indices`."""
        k = self.kernels
        corrections = [(lora.lm_head, rows) for lora, rows in self.corrections if lora.lm_head]
        vocab_size = max([lm_head.out_features, *(correction.columns.stop for correction, _ in corrections)])
        if not len(x):
            return k.from_torch(k.to_torch(x).new_empty(0, vocab_size))
        y = k.linear(x, lm_head.weight, self.metadata)
        if vocab_size > lm_head.out_features:
            y = k.from_torch(F.pad(k.to_torch(y), (0, vocab_size - lm_head.out_features)))
        for correction, rows in corrections:
            start, end = (bisect_left(self._logits_indices, row) for row in (rows.start, rows.stop))
            if start < end:
                self._correct_linear(correction, x[start:end], k.to_torch(y)[start:end])
        return y

    def _correct_linear(self, correction: Correction, x: Activations, y: Tensor) -> None:
        k, y = self.kernels, y[:, correction.columns]
        if replaced := correction.replaced:
            y[:, replaced.indices] = k.to_torch(k.linear(x, replaced.weight, self.metadata))
        self._finish(correction, correction.lora and k.linear(x, correction.lora.lora_a, self.metadata), y)

    def _correct_embedding(self, correction: Correction, token_ids: Sequence[int], y: Tensor) -> None:
        k = self.kernels
        if replaced := correction.replaced:
            ids = torch.tensor(token_ids, device=k.device)
            nearest = torch.searchsorted(replaced.indices, ids).clamp(max=len(replaced.indices) - 1)
            found = replaced.indices[nearest] == ids
            y[found] = k.to_torch(k.embed(replaced.weight, nearest.tolist()))[found]
        self._finish(correction, correction.lora and k.embed(correction.lora.lora_a, token_ids), y)

    def _finish(self, correction: Correction, lora_a_output: Activations | None, y: Tensor) -> None:
        """Apply a correction's LoRA B matrix, DoRA scale and bias to `y`, in place."""
        k = self.kernels
        if lora := correction.lora:
            y.add_(k.to_torch(k.linear(lora_a_output, lora.lora_b, self.metadata)) * lora.scaling)
        if correction.dora_scale is not None:
            y.mul_(correction.dora_scale)
        if correction.bias_delta is not None:
            y.add_(correction.bias_delta)
