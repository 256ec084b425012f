"""A loaded adapter's weights, in the form that a decoder finds in `Span.lora`.

Most adapters have only LoRA A and B matrices for the linear layers, which the kernels apply themselves. Every
other PEFT feature is a correction, which `ForwardBatch` applies afterwards to the adapter's own rows. So each
such feature is written once, for all kernels.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from app.kernels.interface import LoRAHandle, PackedWeight


class ReplacedRows(NamedTuple):
    """The rows of a weight matrix that an adapter replaces or adds, such as those of new tokens."""

    indices: Tensor  # ascending
    weight: PackedWeight  # [indices, in_features]


class EmbeddingLoRA(NamedTuple):
    """LoRA matrices for the embedding or the LM head, which the kernels' batched LoRA does not cover."""

    lora_a: PackedWeight  # [rank, in_features], or for the embedding [vocab_size, rank]
    lora_b: PackedWeight  # [out_features, rank]
    scaling: float


class Correction(NamedTuple):
    """A change that turns some columns of a layer's output into the adapter's. The fields apply in order."""

    columns: slice
    replaced: ReplacedRows | None
    lora: EmbeddingLoRA | None = None
    dora_scale: Tensor | None = None  # [columns]: DoRA's magnitude over the norm of the adapted weight
    bias_delta: Tensor | None = None  # [columns]: from the base model's bias to the adapter's


@dataclass(frozen=True)
class LoRAWeights:
    """Everything that one adapter changes in its base model, packed for the kernels."""

    packed_lora: LoRAHandle | None  # from `Kernels.pack_lora`
    corrections: dict[int, list[Correction]]  # by `linear_id`
    embedding: Correction | None
    lm_head: Correction | None
    parameters: dict[str, Tensor]  # those of `NamedModules.parameters` that it replaces

    @property
    def needs_corrections(self) -> bool:
        return bool(self.corrections or self.embedding or self.lm_head or self.parameters)
