"""What the engine and the adapters ask of a decoder. `native.py` and `driven/` each give it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from app.kernels.interface import Kernels, KvCache, Span

Logits = NDArray[np.float32]  # [rows, vocabulary]


@dataclass(frozen=True)
class Projection:
    """Where one of the checkpoint's linear layers lies within the kernels' matrices, which may fuse some."""

    site: int
    column: int
    inputs: int
    outputs: int

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs


class Decoder(Protocol):
    kernels: Kernels
    vocab_size: int
    positions: int  # the longest sequence that it computes exactly
    kv_values_per_token: int
    weights: int  # how many a step reads
    caches: list[KvCache]  # by layer, once allocated

    # Adapters know modules by the names that transformers gives them.
    projections: dict[str, Projection]
    sites: int
    embedding_name: str
    head_name: str

    def allocate(self, positions: int, blocks: int) -> None:
        """Make a KV cache of `blocks`, for sequences of up to `positions` tokens. A step needs one."""

    def forward(self, tokens: Sequence[int], spans: Sequence[Span], wanted: list[int]) -> Logits:
        """Run the packed `tokens` of all `spans`, and return the logits of the `wanted` rows."""
