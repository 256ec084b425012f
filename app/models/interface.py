"""The interface that the engine and the adapter loader use to reach any decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.config import GeneratorConfig
from app.errors import ModelFault
from app.kernels.interface import Activations, AttentionSpec, Kernels, KVCache, PackedWeight, Span
from app.models.steering import Hooks
from app.quantization.quantizers import Quantizer

Logits = NDArray[np.float32]  # [rows, vocab_size]


def check_finite(logits: Logits) -> None:
    if not np.isfinite(logits.max()):
        raise ModelFault("The model gave logits that are not finite. Its weights are damaged or overflow.")


class ImageBatch(NamedTuple):
    """What a forward pass needs beyond tokens, if some of its sequences have images."""

    rows: list[int]  # those of image tokens
    # [rows, levels, hidden]: their embeddings, and then what Qwen3-VL adds after each of its first layers.
    features: Tensor | None
    rope_positions: Tensor | None = None  # [3, num_tokens]: the time, row and column of every token
    last_keys: Tensor | None = None  # see `TokenOverrides`


class ModelInput(NamedTuple):
    """All that one forward pass reads. The engine builds it, and runners pass it on to the decoder.

    Whatever differs from one sequence to another, such as its positions and its adapter, is in its span.
    """

    token_ids: Sequence[int]  # those of each span in turn, without padding
    spans: Sequence[Span]
    logits_indices: Sequence[int] = ()  # the rows whose logits are wanted
    images: ImageBatch | None = None


class LoadOptions(NamedTuple):
    """The settings of a generator that decide how its weights are loaded."""

    quantization: str | None = None
    streams_experts: bool = False
    mtp: Path | None = None  # the folder or file with its multi-token-prediction layer
    may_round_floats: bool = False  # whether the kernels may round float weights as they pack them

    @classmethod
    def from_config(cls, config: GeneratorConfig) -> Self:
        """Return a generator's options, apart from `mtp`."""
        return cls(
            config.quantization,
            config.expert_cache_gb is not None,
            may_round_floats=config.arithmetic == "fast",
        )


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
    # Whether an adapter targets it only if it has its tensors. A router is a linear layer in some versions
    # of transformers and PEFT and not in others, so the same config may or may not mean it.
    is_optional: bool = False

    @property
    def num_parameters(self) -> int:
        return self.in_features * self.out_features


EXPERT_MODULES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))  # if each expert is a module


class ExpertsInfo(NamedTuple):
    """The name and shape of one layer's experts, and the linear ids of their two grouped weights."""

    name: str
    num_experts: int
    hidden_size: int
    intermediate_size: int
    gate_up_id: int
    down_id: int
    transposed: bool  # as in gpt-oss: a stack is [experts, inputs, outputs], and gate and up alternate

    @property
    def gate_up_order(self) -> Tensor:
        """The outputs of a stack of gate and up projections, in the order that puts the gates first."""
        outputs = torch.arange(2 * self.intermediate_size)
        return outputs.view(-1, 2).T.flatten() if self.transposed else outputs


class LatentProjection(NamedTuple):
    """The linear layer that expands a latent to each head's key and value, held as two grouped weights."""

    name: str
    num_heads: int
    key_dim: int
    value_dim: int
    in_features: int
    key_id: int  # of the transposed key half
    value_id: int


class GroupedProjection(NamedTuple):
    """A linear layer whose inputs and outputs are in groups that do not mix, held as a weight for each."""

    name: str
    in_features: int  # of one group
    out_features: int
    linear_ids: list[int]


@dataclass(frozen=True)
class NamedModules:
    """The modules and parameters that an adapter may change, under the names that transformers gives them."""

    embedding: Projection  # [vocab_size, hidden_size], like the LM head
    lm_head: Projection
    tied: bool
    projections: list[Projection]
    parameters: dict[str, Tensor]  # all other parameters, such as the weights of norms
    shared_parameters: frozenset[str] = frozenset()  # those that cannot differ between the rows of a batch
    experts: tuple[ExpertsInfo, ...] = ()
    latent_projections: tuple[LatentProjection, ...] = ()
    grouped_projections: tuple[GroupedProjection, ...] = ()
    unused: frozenset[str] = frozenset()  # modules that take no part in the computation
    in_other_stages: frozenset[str] = frozenset()  # modules that other pipeline stages hold
    has_vision_tower: bool = False  # one that we run, whose modules are listed apart from these
    can_add_tokens: bool = True  # false if a table that adapters cannot change has a row for each token

    @property
    def num_linear_ids(self) -> int:
        ids = [projection.linear_id for projection in self.projections]
        ids += [each.down_id for each in self.experts] + [each.value_id for each in self.latent_projections]
        ids += [each.linear_ids[-1] for each in self.grouped_projections]
        return 1 + max(ids, default=0)


class Adaptable(NamedTuple):
    """What the adapter loader needs of a decoder or an encoder."""

    kernels: Kernels
    modules: NamedModules


class Decoder(Protocol):
    """A decoder-only language model with a paged KV cache: a `NativeDecoder` or a `TransformersModel`."""

    kernels: Kernels
    vocab_size: int
    max_model_len: int  # the longest sequence that it computes exactly
    attention_specs: list[AttentionSpec]  # of each layer that has a KV cache
    state_bytes: int = 0  # of one sequence's recurrent state
    num_parameters: int  # that a step reads, so without an untied embedding
    kv_caches: list[KVCache]  # once allocated, for each layer of ordinary attention
    states: list[Tensor]  # once allocated, each with the slot as its first dimension
    modules: NamedModules
    layer_indices: range  # of the layers that it holds

    def add_hooks(self, hooks: Hooks, num_directions: int) -> None:
        """Have every steered batch run through `hooks`. Call it at most once, before `allocate_kv_cache`.

        `num_directions` is the length of a steered span's `steering`, or 0 to keep them out of CUDA graphs.
        """

    def allocate_kv_cache(
        self, max_model_len: int, num_blocks: int, num_window_blocks: int = 0, num_states: int = 0
    ) -> None:
        """Allocate the KV cache for sequences of up to `max_model_len` tokens. Call it before any step.

        With `num_window_blocks`, sliding-window layers get that many, which `Span.window_table` addresses.
        """

    def kv_block_views(self) -> list[list[Tensor]]:
        """Return `Kernels.kv_block_views` of the cache of each of `attention_specs`."""
        return list(map(self.kernels.kv_block_views, self.kv_caches))

    def forward_on_device(self, inputs: ModelInput) -> Activations:
        """Run one step, and return the logits of the rows that are wanted.

        A span's `lora` is a `LoRAWeights`. The logits are as wide as the largest vocabulary among the base
        model and the batch's adapters, and a row's logits past its own vocabulary are meaningless.
        """

    def forward(self, inputs: ModelInput) -> Logits:
        """Run `forward_on_device`, and copy the logits to the host."""
        return self.kernels.to_numpy(self.forward_on_device(inputs))
