"""All that an adapter changes in its base model, ready to run. This is what a decoder finds in `Span.lora`.

The kernels compute the LoRA pairs of the layers, which is all that most adapters have. The rest is written
once for every set of kernels, as corrections to the adapter's own rows: see `batch.py`.
"""

from dataclasses import dataclass

from torch import Tensor

from app.kernels.interface import Lora, Matrix


@dataclass(frozen=True)
class OwnRows:
    """The rows of a weight that an adapter replaces or adds."""

    indices: Tensor  # ascending
    matrix: Matrix  # [indices, inputs]


@dataclass(frozen=True)
class Pair:
    """A LoRA pair of the embedding or the head, which the kernels have no site for."""

    a: Matrix  # [rank, inputs], or for the embedding [vocabulary, rank]
    b: Matrix  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class Patch:
    """Turns some columns of the base's output into the adapter's. The parts apply in this order."""

    columns: slice
    own: OwnRows | None
    pair: Pair | None
    gain: Tensor | None  # [columns]: DoRA's magnitude over the norm of the adapted weight
    shift: Tensor | None  # [columns]: from the base's bias to the adapter's


@dataclass(frozen=True)
class Delta:
    pairs: Lora | None
    patches: dict[int, list[Patch]]  # by site
    embedding: Patch | None
    head: Patch | None
    parameters: dict[str, Tensor]  # those of `Modules.parameters` that it replaces

    @property
    def needs_corrections(self) -> bool:
        return bool(self.patches or self.embedding or self.head or self.parameters)
