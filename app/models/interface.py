"""What the engine and the adapters ask of a decoder. `native.py` and `driven/` each give it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from app.kernels.interface import Kernels, KvCache, Matrix, Rows, Span

Logits = NDArray[np.float32]  # [rows, vocabulary]


@dataclass(frozen=True)
class Projection:
    """Where one of the checkpoint's linear layers lies within the kernels' matrices, which may fuse some."""

    name: str
    matrix: Matrix
    inputs: int
    outputs: int
    bias: Tensor | None = None  # in float32, on the host
    site: int = 0
    column: int = 0
    transposed: bool = False  # the checkpoint has it as [inputs, outputs]

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs


@dataclass(frozen=True)
class Modules:
    """What an adapter may change, by the names that transformers gives them."""

    embedding: Projection  # a row for each token, as the head has
    head: Projection
    tied: bool
    projections: list[Projection]
    parameters: dict[str, Tensor]  # all the others, such as the weights of norms
    fixed: frozenset[str] = frozenset()  # those of them that cannot differ between the rows of a batch
    elsewhere: frozenset[str] = frozenset()  # the modules of other stages; a table among them has no matrix

    @property
    def sites(self) -> int:
        return 1 + max((projection.site for projection in self.projections), default=0)


class Decoder(Protocol):
    kernels: Kernels
    vocab_size: int
    positions: int  # the longest sequence that it computes exactly
    kv_values_per_token: int
    weights: int  # how many a step reads
    caches: list[KvCache]  # by layer, once allocated
    modules: Modules

    def allocate(self, positions: int, blocks: int) -> None:
        """Make a KV cache of `blocks`, for sequences of up to `positions` tokens. A step needs one."""

    def compute(self, tokens: Sequence[int], spans: Sequence[Span], wanted: list[int]) -> Rows:
        """Run the packed `tokens` of all `spans`, and return the logits of the `wanted` rows, in order.

        A span's `lora` is a `Delta`. The logits are as wide as the largest vocabulary in the batch or the
        base's, and mean nothing past a row's own.
        """

    def forward(self, tokens: Sequence[int], spans: Sequence[Span], wanted: list[int]) -> Logits:
        """The same, on the host."""
        return self.kernels.to_numpy(self.compute(tokens, spans, wanted))
