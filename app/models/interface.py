"""The interface that the engine and the adapter loader use to reach any decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from app.errors import ModelFault
from app.kernels.interface import Activations, Kernels, KVCache, PackedWeight, Span
from app.quantization.quantizers import Quantizer

Logits = NDArray[np.float32]  # [rows, vocab_size]


def check_finite(logits: Logits) -> None:
    if not np.isfinite(logits.max()):
        raise ModelFault("The model gave logits that are not finite. Its weights are damaged or overflow.")


@dataclass(frozen=True)
class Projection:
    """One linear layer or embedding of the checkpoint, and where it lies in a possibly fused weight."""

    name: str
    weight: PackedWeight  # None for an embedding or LM head that another pipeline stage holds
    in_features: int
    out_features: int
    bias: Tensor | None = None  # in float32, on the host
    linear_id: int = 0  # of the fused weight; see `Kernels.pack_weight`
    output_offset: int = 0  # its first column among the fused weight's outputs
    transposed: bool = False  # the checkpoint has it as [in_features, out_features]
    quantizer: Quantizer | None = None  # that rounded it, if the config asked for that

    @property
    def num_parameters(self) -> int:
        return self.in_features * self.out_features


@dataclass(frozen=True)
class NamedModules:
    """The modules and parameters that an adapter may change, under the names that transformers gives them."""

    embedding: Projection  # [vocab_size, hidden_size], like the LM head
    lm_head: Projection
    tied: bool
    projections: list[Projection]
    parameters: dict[str, Tensor]  # all other parameters, such as the weights of norms
    shared_parameters: frozenset[str] = frozenset()  # those that cannot differ between the rows of a batch
    in_other_stages: frozenset[str] = frozenset()  # modules that other pipeline stages hold

    @property
    def num_linear_ids(self) -> int:
        return 1 + max((projection.linear_id for projection in self.projections), default=0)


class Decoder(Protocol):
    """A decoder-only language model with a paged KV cache: a `NativeDecoder` or a `TransformersModel`."""

    kernels: Kernels
    vocab_size: int
    max_model_len: int  # the longest sequence that it computes exactly
    head_dim: int
    kv_values_per_token: int
    num_parameters: int  # that a step reads, so without an untied embedding
    kv_caches: list[KVCache]  # by layer, once allocated
    modules: NamedModules

    def allocate_kv_cache(self, max_model_len: int, num_blocks: int) -> None:
        """Allocate the KV cache for sequences of up to `max_model_len` tokens. Call it before any step."""

    def forward_on_device(
        self, token_ids: Sequence[int], spans: Sequence[Span], logits_indices: list[int]
    ) -> Activations:
        """Run one step on the concatenated tokens of `spans`, and return the logits of the given rows.

        A span's `lora` is a `LoRAWeights`. The logits are as wide as the largest vocabulary among the base
        model and the batch's adapters, and a row's logits past its own vocabulary are meaningless.
        """

    def forward(self, token_ids: Sequence[int], spans: Sequence[Span], logits_indices: list[int]) -> Logits:
        """Run `forward_on_device`, and copy the logits to the host."""
        return self.kernels.to_numpy(self.forward_on_device(token_ids, spans, logits_indices))
