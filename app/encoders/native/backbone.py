"""The interface of a backbone: the transformer that turns tokens into hidden states, without any head."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from app.encoders.native.batch import EncoderBatch
from app.kernels.encoder import EncoderAttentionSpec, EncoderKernels
from app.kernels.interface import Activations
from app.models.interface import LoadOptions, NamedModules, Projection
from app.models.layers.loader import Inventory, ModuleLoader
from app.models.tensors import CheckpointTensors

NO_LM_HEAD = "(no LM head)"  # no tensor has this name, so an adapter that changes an LM head is refused


class HeadLayer(NamedTuple):
    """A layer of one of transformers' heads: a linear layer, or a layer norm if its weight is a vector."""

    name: str
    activation: Callable[[Tensor], Tensor] | None = None
    has_bias: bool = True


class Backbone(ABC):
    """A family's transformer on our kernels, with a description of the heads that transformers gives it."""

    prefix: str  # of the backbone's tensors, in a checkpoint that has a head
    modules: NamedModules
    max_positions: int
    eps: float
    classifier: tuple[HeadLayer, ...]
    classifier_pooling = "cls"
    language_head: tuple[HeadLayer, ...] = ()  # its last layer gives a logit for each token of the vocabulary

    def __init__(self, config: Any, folder: Path, kernels: EncoderKernels, options: LoadOptions) -> None:
        self.config, self.kernels = config, kernels

    @classmethod
    @abstractmethod
    def supports(cls, config: Any) -> bool:
        """Return whether the kernels compute what a config of this family describes."""

    @abstractmethod
    def hidden_states(self, batch: EncoderBatch) -> Activations:
        """Return the last layer's output for each token."""

    def open(self, folder: Path, options: LoadOptions) -> CheckpointTensors:
        """Open a checkpoint of this family. Its names lose the prefix, and are spelled as they are today."""
        tensors = CheckpointTensors(folder, options)
        tensors.rename(
            [(f"^{self.prefix}", ""), (r"Norm\.gamma$", "Norm.weight"), (r"Norm\.beta$", "Norm.bias")]
        )
        return tensors


def load_embedding(load: ModuleLoader, name: str, rows: int, width: int) -> Projection:
    """Load a table of token embeddings. It is never quantised, as a lookup would be no faster for that."""
    name = load.prefix + name
    read = load.tensors.take_matrix(f"{name}.weight", rows, width)
    stored = load.tensors.matrices.stored(name, width, read, quantized=False)
    return Projection(name, load.kernels.load_weight([stored]), width, rows)


def named_modules(embedding: Projection, loaded: Inventory) -> NamedModules:
    """Return what an adapter may change. To the adapter loader, a backbone is a pipeline's first stage."""
    return NamedModules(
        embedding,
        replace(embedding, name=NO_LM_HEAD, weight=None),
        tied=False,
        projections=list(loaded.projections),
        parameters=dict(loaded.parameters),
        shared_parameters=frozenset(loaded.shared_parameters),
        in_other_stages=frozenset([NO_LM_HEAD]),
    )


def prepare_attention(
    backbone: Backbone, loaded: Inventory, is_causal: bool = False, relative_bias: Tensor | None = None
) -> None:
    """Give each attention layer what the encoder's kernels take in place of a KV cache."""
    kernels = backbone.kernels
    cos_sin = cache(lambda rope: rope and rope.cos_sin(backbone.max_positions).to(kernels.device))
    for attention in loaded.attention:
        spec = replace(attention.spec, cos_sin=cos_sin(attention.rope))
        attention.kv_cache = kernels.prepare_attention(EncoderAttentionSpec(spec, is_causal, relative_bias))
