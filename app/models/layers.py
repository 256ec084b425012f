"""The layers of one step, each row computed with its own adapter.

Every layer first runs for the whole batch on the kernels. Where an adapter is more than LoRA pairs, its rows
are then corrected in place, so it neither slows down nor touches the arithmetic of the others.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from app.kernels.interface import Kernels, KvCache, Matrix, Plan, Rows, Span, Vector, lora_runs
from app.models.interface import Projection
from app.models.lora_weights import Delta, Patch


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    site: int


@dataclass(frozen=True)
class Norm:
    name: str  # of its weight
    weight: Vector
    eps: float


class Batch:
    def __init__(
        self, kernels: Kernels, spans: Sequence[Span], wanted: Sequence[int], plan: Plan | None = None
    ) -> None:
        """A `plan` without spans stands for any batch that needs no corrections."""
        self._kernels, self._spans, self._wanted = kernels, spans, wanted
        self.plan = plan or kernels.plan(
            [replace(span, lora=span.lora and span.lora.pairs) for span in spans]
        )
        self.rows = sum(span.length for span in spans)
        self.corrected: list[tuple[Delta, slice]] = [
            (delta, slice(first, end)) for delta, first, end in lora_runs(spans) if delta.needs_corrections
        ]
        self._patches: dict[int, list[tuple[list[Patch], slice]]] = {}  # by site
        for delta, rows in self.corrected:
            for site, patches in delta.patches.items():
                self._patches.setdefault(site, []).append((patches, rows))

    def embed(self, table: Projection, tokens: Sequence[int]) -> Rows:
        k = self._kernels
        patches = [(delta.embedding, rows) for delta, rows in self.corrected if delta.embedding]
        if not patches:
            return k.embed(table.matrix, tokens)
        x = k.embed(table.matrix, [min(token, table.outputs - 1) for token in tokens])
        for patch, rows in patches:
            self._patch_lookup(patch, tokens[rows], k.to_torch(x)[rows])
        return x

    def rms_norm(self, x: Rows, norm: Norm) -> Rows:
        k = self._kernels
        y = k.rms_norm(x, norm.weight, norm.eps)
        for delta, rows in self.corrected:
            if (weight := delta.parameters.get(norm.name)) is not None:
                y[rows] = k.rms_norm(x[rows], k.vector(weight), norm.eps)
        return y

    def linear(self, x: Rows, layer: Linear, add_to: Rows | None = None) -> Rows:
        k = self._kernels
        if not (patched := self._patches.get(layer.site)):
            return k.linear(x, layer.matrix, self.plan, add_to)

        residuals = []  # set aside, as a patch is for the layer's output alone
        if add_to is not None:
            for _, rows in patched:
                residuals.append((k.to_torch(add_to)[rows].clone(), rows))
                add_to[rows] = 0
        y = k.linear(x, layer.matrix, self.plan, add_to)
        for patches, rows in patched:
            for patch in patches:
                self._patch_product(patch, x[rows], k.to_torch(y)[rows])
        for residual, rows in residuals:
            k.to_torch(y)[rows] += residual
        return y

    def attend(self, qkv: Rows, cache: KvCache, qk_norms: Mapping[str, Tensor] | None = None) -> Rows:
        """`qk_norms` are the cache's, by name. Rows whose adapter has others attend again, with those."""
        k = self._kernels
        if not (qk_norms and self.corrected):
            return k.attend(qkv, cache, self.plan)
        again = [
            (rows, k.to_torch(qkv)[rows].clone(), [delta.parameters.get(*each) for each in qk_norms.items()])
            for delta, rows in self.corrected
            if not delta.parameters.keys().isdisjoint(qk_norms)
        ]
        y = k.attend(qkv, cache, self.plan)
        for rows, inputs, norms in again:
            plan = k.plan(self._bare_spans(rows))
            y[rows] = k.attend(k.from_torch(inputs), cache, plan, k.vector(torch.stack(norms)))
        return y

    def logits(self, x: Rows, head: Projection) -> Rows:
        """From the wanted rows alone."""
        k = self._kernels
        patches = [(delta.head, self._among_wanted(rows)) for delta, rows in self.corrected if delta.head]
        width = max([head.outputs, *(patch.columns.stop for patch, _ in patches)])
        if not len(x):
            return k.from_torch(k.to_torch(x).new_empty(0, width))
        y = k.linear(x, head.matrix, self.plan)
        if width > head.outputs:
            y = k.from_torch(F.pad(k.to_torch(y), (0, width - head.outputs)))
        for patch, rows in patches:
            if rows.start < rows.stop:
                self._patch_product(patch, x[rows], k.to_torch(y)[rows])
        return y

    def _patch_product(self, patch: Patch, x: Rows, y: Tensor) -> None:
        k, y = self._kernels, y[:, patch.columns]
        if patch.own:
            y[:, patch.own.indices] = k.to_torch(k.linear(x, patch.own.matrix, self.plan))
        self._finish(patch, patch.pair and k.linear(x, patch.pair.a, self.plan), y)

    def _patch_lookup(self, patch: Patch, tokens: Sequence[int], y: Tensor) -> None:
        k = self._kernels
        if own := patch.own:
            ids = torch.tensor(tokens, device=k.device)
            places = torch.searchsorted(own.indices, ids).clamp(max=len(own.indices) - 1)
            found = own.indices[places] == ids
            y[found] = k.to_torch(k.embed(own.matrix, places.tolist()))[found]
        self._finish(patch, patch.pair and k.embed(patch.pair.a, tokens), y)

    def _finish(self, patch: Patch, low_rank: Rows | None, y: Tensor) -> None:
        k = self._kernels
        if patch.pair:
            y.add_(k.to_torch(k.linear(low_rank, patch.pair.b, self.plan)) * patch.pair.scale)
        if patch.gain is not None:
            y.mul_(patch.gain)
        if patch.shift is not None:
            y.add_(patch.shift)

    def _among_wanted(self, rows: slice) -> slice:
        return slice(bisect_left(self._wanted, rows.start), bisect_left(self._wanted, rows.stop))

    def _bare_spans(self, rows: slice) -> list[Span]:
        ends = zip(self._spans, accumulate(span.length for span in self._spans), strict=True)
        return [replace(span, lora=None) for span, end in ends if rows.start < end <= rows.stop]
