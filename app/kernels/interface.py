"""What a decoder asks of a device.

Each implementation lays out weights, caches and activations as it likes, so those types are opaque here:
a decoder only hands back what it was given.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

Rows: TypeAlias = Any  # activations, [tokens, features], whose rows can be sliced and assigned
Vector: TypeAlias = Any
Matrix: TypeAlias = Any
Lora: TypeAlias = Any
KvCache: TypeAlias = Any
Plan: TypeAlias = Any
Layers: TypeAlias = Callable[[Rows, Plan], Rows]  # they change the rows in place


@dataclass(frozen=True)
class LowRank:
    """One LoRA pair. It adds `scale * x @ a.T @ b.T` to a matrix's outputs from `column` on."""

    a: torch.Tensor  # [rank, inputs]
    b: torch.Tensor  # [outputs, rank]
    scale: float
    column: int


@dataclass(frozen=True)
class Attention:
    """One layer's attention, apart from its projections."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary: torch.Tensor | None = None  # [positions, head_dim]: the cosines, then the sines
    window: int | None = None  # how many tokens a query sees, itself included
    qk_norm: torch.Tensor | None = None  # [2, head_dim]: RMS weights of queries and of keys
    eps: float = 0.0
    scale: float | None = None  # of the scores, where it is not 1 / sqrt(head_dim)
    softcap: float | None = None  # a score becomes `softcap * tanh(score / softcap)`

    @property
    def score_scale(self) -> float:
        return self.scale or 1 / math.sqrt(self.head_dim)

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim


@dataclass(frozen=True)
class Span:
    """One sequence's rows in a step."""

    start: int  # position of the first row; all before it is in the cache
    length: int
    blocks: Sequence[int]
    lora: Lora | None = None


def lora_runs(spans: Sequence[Span]) -> Iterator[tuple[Lora, int, int]]:
    """(adapter, first row, end row) for each stretch of rows that share an adapter."""
    row = 0
    for _, group in groupby(spans, key=lambda span: id(span.lora)):
        run = list(group)
        first, row = row, row + sum(span.length for span in run)
        if run[0].lora is not None:
            yield run[0].lora, first, row


class Kernels(Protocol):
    name: str
    device: torch.device
    dtype: torch.dtype  # of activations and the KV cache
    block_size: int  # tokens in a KV block
    keeps_logits: bool  # whether tokens are better drawn on the device
    warnings: list[str]  # why it is slower than it should be

    # Loading. Adapters use these and `embed` while another thread is in a step, so they share no scratch.

    def vector(self, weight: torch.Tensor) -> Vector: ...

    def matrix(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, site: int = 0, exact: bool = False
    ) -> Matrix:
        """Adapters refer to it by `site`; site 0 takes none. An `exact` matrix is never quantised."""

    def lora(self, pairs: Mapping[int, Sequence[LowRank]], sites: int) -> Lora:
        """An adapter, from its pairs by site. A site has at most three, on separate columns."""

    def kv_cache(self, attention: Attention, blocks: int) -> KvCache: ...

    def by_block(self, cache: KvCache) -> list[torch.Tensor]:
        """Views of all that a cache holds, each with the block as its first dimension."""

    def record(self, layers: Layers, width: int, positions: int) -> Layers:
        """The same layers, cheaper to launch. They must do nothing but call these kernels."""

    # A step

    def plan(self, spans: Sequence[Span]) -> Plan:
        """Work out once what every layer needs to know about the batch."""

    def embed(self, table: Matrix, tokens: Sequence[int]) -> Rows:
        """Rows of any matrix, as they were rounded and without its bias."""

    def take(self, x: Rows, rows: Sequence[int]) -> Rows: ...

    def rms_norm(self, x: Rows, weight: Vector, eps: float) -> Rows: ...

    def linear(self, x: Rows, matrix: Matrix, plan: Plan, add_to: Rows | None = None) -> Rows:
        """`x @ weight.T + bias` plus each row's adapter, added in place to `add_to` if that is given."""

    def swiglu(self, gate_up: Rows) -> Rows: ...

    def attend(self, qkv: Rows, cache: KvCache, plan: Plan, qk_norm: Vector | None = None) -> Rows:
        """Rotate queries and keys, store keys and values, and attend causally within each sequence.

        It may overwrite `qkv`. A `qk_norm` stands in for that of the cache's `Attention`.
        """

    def to_numpy(self, x: Rows) -> NDArray[np.float32]: ...

    # For the work that is left to torch. Both share the memory of what is contiguous.

    def from_torch(self, x: torch.Tensor) -> Rows: ...

    def to_torch(self, x: Rows) -> torch.Tensor: ...
