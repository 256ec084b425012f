"""The kernels that DeepSeek-V4 needs beyond other decoders, in torch: compressed attention and streams.

They take tensors on any backend. Each works on the whole batch at once, and none waits for the device.
`compressed_layout` describes their caches.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from app.kernels.compressed_layout import (
    POSITION,
    SPAN_START,
    STATE_SLOT,
    CompressedLayout,
    EntryLists,
    entries_per_block,
)
from app.kernels.interface import AttentionSpec, BatchMetadata, Kernels, Span

MAX_HEAD_DIM = 512
MAX_SCRATCH = 2**26  # values, beyond which a step's rows are taken in chunks

Layout: TypeAlias = Any  # see `CompressedKernels.layout`
Chosen: TypeAlias = Any  # see `CompressedKernels.select`


def entry_dtype(kv_dtype: torch.dtype) -> torch.dtype:
    """Return the type of entries, which have no scales and so are never integers."""
    return kv_dtype if kv_dtype.is_floating_point else torch.float16


@dataclass(frozen=True, kw_only=True)
class EntrySpec(AttentionSpec):
    """The shape of a paged cache that has one vector for each `ratio` tokens."""

    ratio: int
    block_size: int

    @property
    def per_block(self) -> int:
        return entries_per_block(self.block_size, self.ratio)

    def kv_bytes_per_token(self, dtype: torch.dtype) -> int:
        return math.ceil(self.per_block * self.head_dim * entry_dtype(dtype).itemsize / self.block_size)


class EntryCache(NamedTuple):
    """An allocated cache of entries."""

    entries: Tensor  # [slots, head_dim]
    ratio: int
    max_count: int  # of one sequence


class StreamGates(NamedTuple):
    """The parameters of a hyper-connection, from which each row gets the gates of its streams.

    The gates are a weight for reading each stream. Unless it only reads, they go on with a weight for writing
    to each, and then a `[from, to]` matrix that mixes them.
    """

    weight: Tensor  # [gates, num_streams * hidden]
    scale: Tensor  # [gates]
    bias: Tensor  # [gates]
    num_streams: int
    sinkhorn_steps: int
    eps: float
    norm_eps: float


class CompressedKernels:
    """The definition of these kernels, which runs on any device."""

    fits_cuda_graphs = False

    def layout(self, kernels: Kernels, spans: Sequence[Span], metadata: BatchMetadata) -> Layout:
        """Compute once per step where its rows find earlier tokens."""
        return CompressedLayout(spans, kernels.block_size, kernels.device)

    def read_streams(self, x: Tensor, parameters: StreamGates) -> tuple[Tensor, Tensor]:
        """Return a weighted sum of the streams that lie side by side in each row, and the row's gates."""
        weight, scale, bias, count, steps, eps, norm_eps = parameters
        normed = torch.rms_norm(x.float(), x.shape[1:], eps=norm_eps)
        logits = torch.addcmul(bias, normed @ weight.T, scale)
        reads, writes = logits[:, : 2 * count].sigmoid().tensor_split([count], dim=1)
        gates = [reads + eps]
        if len(weight) > count:
            mixing = self._sinkhorn(logits[:, 2 * count :].unflatten(1, (count, count)), steps, eps)
            gates += [2 * writes, mixing.flatten(1)]
        total = (gates[0][..., None] * x.unflatten(1, (count, -1))).sum(1)
        return total.to(x.dtype), torch.cat(gates, dim=1)

    def write_streams(self, x: Tensor, y: Tensor, gates: Tensor) -> Tensor:
        """Return the streams `x` mixed with each other, plus each one's share of `y`."""
        count = x.shape[1] // y.shape[1]
        sources = torch.cat([y, x], dim=1).view(len(x), 1 + count, -1)
        return (gates[:, count:].reshape(-1, 1 + count, count).mT.to(x.dtype) @ sources).flatten(1)

    def compress(self, x: Tensor, ring: Tensor, bias: Tensor, layout: Layout) -> Tensor:
        """Pool each group that is complete, into the row of its last token. Other rows are zero.

        A row of `x` has values and then their gates, to which `bias` is added by the place in the group. Each
        feature is a mean over the group, weighted by the softmax of its gates. If the ring holds two groups,
        the first half of the features is for the next group, which then pools both.
        """
        ratio, size = len(bias), ring.shape[1]
        last_rows = layout.groups(ratio).last_rows
        recent, exists = _recent(x, ring, layout, last_rows)
        _remember(x, ring, layout)
        values, gates = recent.chunk(2, dim=2)
        gates = (gates + bias.repeat(size // ratio, 1)).masked_fill(~exists[..., None], -torch.inf)
        if size > ratio:
            half = bias.shape[1] // 2
            values, gates = (
                torch.cat([each[:, :ratio, :half], each[:, ratio:, half:]], dim=1) for each in (values, gates)
            )
        # Along the last dimension, torch's order of summing does not depend on the batch.
        pooled = (gates.mT.contiguous().softmax(2) * values.mT.contiguous()).sum(2)
        return x.new_zeros(len(x), pooled.shape[1]).index_copy_(0, last_rows, pooled.to(x.dtype))

    def store(self, x: Tensor, cache: EntryCache, layout: Layout) -> None:
        """Write the rows that complete a group to the cache."""
        groups = layout.groups(cache.ratio)
        cache.entries.index_copy_(0, groups.slots, x[groups.last_rows].to(cache.entries.dtype))

    def select(self, q: Tensor, weights: Tensor, keys: EntryCache, top_k: int, layout: Layout) -> Chosen:
        """Return each row's `top_k` entries, oldest first, by their sums of `weights * relu(q @ key)`."""
        visible = layout.groups(keys.ratio).visible
        scores = self._index_scores(q, weights, keys.entries, visible)
        best = scores.topk(min(top_k, scores.shape[1]), sorted=False).indices.sort().values
        rows = torch.arange(len(q), device=q.device)
        return EntryLists(visible.slots[visible.lists[:, None], best], rows, visible.counts.clamp(max=top_k))

    def attention(
        self,
        q: Tensor,
        kv: Tensor,
        ring: Tensor,
        cache: EntryCache,
        chosen: Chosen | None,
        sinks: Tensor,
        layout: Layout,
    ) -> Tensor:
        """Attend to the latest tokens, and to all entries or to those chosen from a cache of that ratio.

        Each is the key and the value of all heads.
        """
        y = self._attend(
            q, kv, ring, cache.entries, chosen or layout.groups(cache.ratio).visible, sinks, layout
        )
        _remember(kv, ring, layout)
        return y

    def _sinkhorn(self, logits: Tensor, steps: int, eps: float) -> Tensor:
        """Take the softmax of each matrix's rows, and bring it near to a doubly stochastic one."""
        mixing = logits.softmax(2) + eps
        for dim in [1, *[2, 1] * (steps - 1)]:
            mixing = mixing / (mixing.sum(dim, keepdim=True) + eps)
        return mixing

    def _index_scores(self, q: Tensor, weights: Tensor, keys: Tensor, visible: EntryLists) -> Tensor:
        parts = []
        for rows in _chunks(q, visible.slots.shape[1]):
            own, exists = _listed(keys, visible, rows)
            products = (q[rows].float() @ own.float().mT).relu_()
            parts.append((weights[rows, None].float() @ products)[:, 0].masked_fill(~exists, -torch.inf))
        return torch.cat(parts)

    def _attend(
        self,
        q: Tensor,
        kv: Tensor,
        ring: Tensor,
        entries: Tensor,
        chosen: EntryLists,
        sinks: Tensor,
        layout: CompressedLayout,
    ) -> Tensor:
        parts = []
        for rows in _chunks(q, ring.shape[1] + chosen.slots.shape[1]):
            recent, older = _recent(kv, ring, layout, rows), _listed(entries, chosen, rows)
            keys = torch.cat([recent[0].to(q.dtype), older[0].to(q.dtype)], dim=1)
            exists = torch.cat([recent[1], older[1]], dim=1)
            scores = (
                (q[rows] * q.shape[2] ** -0.5 @ keys.mT).float().masked_fill(~exists[:, None], -torch.inf)
            )
            scores = torch.cat([scores, sinks[:, None].expand(len(rows), -1, 1)], dim=2)
            parts.append(scores.softmax(2)[..., :-1].to(q.dtype) @ keys)
        return torch.cat(parts)


def _chunks(q: Tensor, num_keys: int) -> Iterator[Tensor]:
    """Split the indices of the rows, so that scratch memory has a bound."""
    yield from torch.arange(len(q), device=q.device).split(max(1, MAX_SCRATCH // (num_keys * q.shape[2])))


def _listed(entries: Tensor, lists: EntryLists, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return some rows' entries, padded with zeros, and which of them exist."""
    slots = lists.slots[lists.lists[rows]]
    exists = torch.arange(slots.shape[1], device=slots.device) < lists.counts[rows, None]
    return entries[slots].masked_fill_(~exists[..., None], 0), exists


def _recent(x: Tensor, ring: Tensor, layout: CompressedLayout, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tokens up to each of some rows, as many as a ring holds, and which of them exist."""
    own, size = layout.rows[rows, :, None], ring.shape[1]
    offsets = torch.arange(1 - size, 1, device=x.device)
    positions = own[:, POSITION] + offsets
    new, old = x[(rows[:, None] + offsets).clamp(min=0)], ring[own[:, STATE_SLOT], positions % size]
    tokens = torch.where((positions >= own[:, SPAN_START])[..., None], new, old)
    return tokens.masked_fill_(positions[..., None] < 0, 0), positions >= 0


def _remember(x: Tensor, ring: Tensor, layout: CompressedLayout) -> None:
    update = layout.ring_update(ring.shape[1])
    ring.index_copy_(0, update.copy_to, ring[update.copy_from])
    ring.flatten(0, 1).index_copy_(0, update.places, x[update.rows].float())
