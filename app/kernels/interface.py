"""The interface between a decoder and a kernel backend.

Each backend chooses its own layout for weights, KV caches and activations, so those types are opaque here.
A decoder only passes back what the backend gave it. A row is one token of the batch.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from app.quantization.formats import Matrix, StoredMatrix

Activations: TypeAlias = Any  # [num_tokens, features], whose rows can be sliced and assigned
PackedVector: TypeAlias = Any
PackedWeight: TypeAlias = Any  # with its bias, and with `linear_id` as an attribute
GroupedWeight: TypeAlias = Any  # matrices of one shape, such as one projection of all of a layer's experts
LoRAHandle: TypeAlias = Any  # one adapter's weights
KVCache: TypeAlias = Any  # of one layer
BatchMetadata: TypeAlias = Any  # with the rows' `positions`, and `steering`, which is None if no row has any
LayerStack: TypeAlias = Callable[[Activations, BatchMetadata], Activations]  # it may overwrite its input


class LoRALayerWeights(NamedTuple):
    """The LoRA matrices of one linear layer. They add `scaling * x @ lora_a.T @ lora_b.T` to its output.

    For a `GroupedWeight`, each has a first dimension of groups, which is 1 if all groups share the matrix.
    """

    lora_a: torch.Tensor  # [rank, in_features]
    lora_b: torch.Tensor  # [out_features, rank]
    scaling: float
    output_offset: int  # the layer's first column among the outputs of a fused weight
    # [2, out_features]: DoRA's factor for each output, and a term that is then added.
    dora: torch.Tensor | None = None


LoRALayers: TypeAlias = Mapping[int, Sequence[LoRALayerWeights]]  # by `linear_id`


@dataclass(frozen=True)
class AttentionSpec:
    """The shape and settings of one layer's attention, apart from its projections."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    cos_sin: torch.Tensor | None = None  # [max_model_len, rotated features]: RoPE's cosines, then its sines
    sliding_window: int | None = None  # how many tokens a query sees, itself included
    qk_norm: torch.Tensor | None = None  # [2, head_dim]: the RMS norm weights of queries and of keys
    eps: float = 0.0
    scale: float | None = None  # of the scores, if it is not 1 / sqrt(head_dim)
    softcap: float | None = None  # a score becomes `softcap * tanh(score / softcap)`
    sinks: torch.Tensor | None = None  # [num_heads]: a score that joins each softmax, and has no value
    # Whether the rotated keys serve as values, which `qkv` then lacks. See `Kernels.shares_kv`.
    values_are_keys: bool = False

    @property
    def softmax_scale(self) -> float:
        return self.scale or 1 / math.sqrt(self.head_dim)

    @property
    def q_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def kv_parts(self) -> int:
        """How many vectors a token caches in each KV head."""
        return 1 if self.values_are_keys else 2

    def kv_bytes_per_token(self, dtype: torch.dtype) -> int:
        """Return the size of a token's keys and values. In integers, each vector has a float32 scale."""
        scales = 0 if dtype.is_floating_point else 4 * self.num_kv_heads
        return self.kv_parts * (self.kv_size * dtype.itemsize + scales)


DEFAULT_ATTENTION_SPEC = AttentionSpec(num_heads=4, num_kv_heads=2, head_dim=64)


class Activation(NamedTuple):
    """A gated linear unit: `gate * sigmoid(slope * gate + cubic * gate**3) * (up + shift)`."""

    slope: float = 1.0
    cubic: float = 0.0
    shift: float = 0.0
    limit: float = math.inf  # `gate` is first clamped to at most this, and `up` to within this of zero
    sigmoid_only: bool = False  # whether to leave out the first factor


SILU, SIGMOID = Activation(), Activation(sigmoid_only=True)
GELU_TANH = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


class RoutingSpec(NamedTuple):
    """How a router's logits choose each row's experts, and weight them."""

    top_k: int
    sigmoid: bool = False  # whether a score is the sigmoid of a logit, and not the softmax of all
    normalize: bool = True  # whether the chosen scores are divided by `eps` plus their sum
    eps: float = 0.0
    scale: float = 1.0
    num_groups: int = 1  # of adjacent experts
    top_groups: int = 1  # experts come only from so many groups, ranked by the sum of their best two


class ScanSpec(NamedTuple):
    """A linear recurrence, which keeps a matrix `S` of `[key_dim, value_dim]` for each value head.

    With a time step `dt = softplus(gate + dt_bias)`, each token decays `S` by `exp(-rate * dt)`, adds
    `outer(k, update)` to it, and outputs `q @ S + skip * v`. In Mamba-2, the update is `dt * v`. Under the
    gated delta rule it is `sigmoid(beta) * (v - k @ S)`, and `q` and `k` are first normalised.
    """

    num_key_heads: int
    delta_rule: bool
    dt_min: float = 0.0
    dt_max: float = math.inf


NO_BLOCK = -1  # in a block table, for a block behind the sliding window
NO_STATE = -1  # the slot of the state before a sequence's first token, which is all zeros


@dataclass(frozen=True)
class Span:
    """The consecutive tokens of one sequence that a step computes: a prefill chunk, or decode tokens."""

    start: int  # the position of the first token; all earlier ones are in the KV cache
    length: int
    block_table: Sequence[int]
    lora: LoRAHandle | None = None
    window_table: Sequence[int] = ()  # the block table of sliding-window layers, if they have their own
    # The slot of the recurrent state before the first token, and then the slot to leave it in after each.
    state_slots: Sequence[int] = ()
    steering: Sequence[float] = ()  # its scale for each of the model's directions; empty if it is not steered
    rope_offset: int = 0  # is added to its positions for RoPE. An image may take fewer positions than tokens.


class TokenOverrides(NamedTuple):
    """What attention would otherwise derive from each token's position. Only prompts with images need it."""

    cos_sin: torch.Tensor | None = None  # [num_tokens, rotated features]: each token's own rotation
    last_keys: torch.Tensor | None = None  # [num_tokens]: the last position that each sees, within its span

    def of_rows(self, rows: slice) -> "TokenOverrides":
        return TokenOverrides(*(None if each is None else each[rows] for each in self))


NO_OVERRIDES = TokenOverrides()


def window_spans(spans: Sequence[Span]) -> list[Span]:
    """Return the spans as sliding-window layers see them, or none if those have no tables of their own."""
    windowed = (span for span in spans if span.window_table)
    return [Span(s.start, s.length, s.window_table, rope_offset=s.rope_offset) for s in windowed]


def steering_scales(spans: Sequence[Span]) -> NDArray[np.float32] | None:
    """Return each row's scales as `[num_tokens, num_directions]`, or None if no span is steered."""
    if not (count := max((len(span.steering) for span in spans), default=0)):
        return None
    scales = np.array([span.steering or [0.0] * count for span in spans], np.float32)
    return scales.repeat([span.length for span in spans], axis=0)


def rounding_eps(*dtypes: torch.dtype) -> float:
    """Return the relative step of the coarsest of some types."""
    return max(torch.finfo(dtype).eps if dtype.is_floating_point else 1 / 127 for dtype in dtypes)


def lora_segments(spans: Sequence[Span]) -> Iterator[tuple[LoRAHandle, int, int]]:
    """Yield (adapter, start row, end row) for each segment: a run of rows that use the same adapter."""
    end = 0
    for _, group in groupby(spans, key=lambda span: id(span.lora)):
        segment = list(group)
        start, end = end, end + sum(span.length for span in segment)
        if segment[0].lora is not None:
            yield segment[0].lora, start, end


class Kernels(Protocol):
    """A kernel backend: it packs a model's weights for one device, and runs the operations of a step.

    Adapters are loaded while another thread is in a step, so `embed` and the `pack_` methods must not share
    scratch memory with the other methods.
    """

    name: str
    device: torch.device
    activation_dtype: torch.dtype
    kv_dtype: torch.dtype
    eps: float  # the relative error with which it rounds activations, keys or values
    block_size: int  # tokens in a KV block
    samples_on_device: bool  # whether sampling there is faster than copying the logits to the host
    shares_kv: bool  # whether it supports `AttentionSpec.values_are_keys`
    streams_experts: bool  # whether it reads experts from disk as they are chosen
    warnings: list[str]  # reasons why it is slower than it should be

    def pack_vector(self, weight: torch.Tensor) -> PackedVector:
        """Copy a small parameter, such as a norm's weight, to the device in the activations' dtype."""

    def pack_weight(
        self, weight: Matrix, bias: torch.Tensor | None = None, linear_id: int = 0
    ) -> PackedWeight:
        """Copy an `[out_features, in_features]` weight into the backend's layout.

        `linear_id` is the key of its LoRA matrices in every adapter. The id 0 means that it takes no LoRA.
        """

    def load_weight(
        self, matrices: Sequence[StoredMatrix], bias: torch.Tensor | None = None, linear_id: int = 0
    ) -> PackedWeight:
        """Pack matrices of a base model that share their input as one weight. The backend may cache that."""

    def pack_grouped(self, weights: torch.Tensor, linear_id: int) -> GroupedWeight:
        """Copy `[groups, out_features, in_features]` weights into the backend's layout."""

    def load_experts(
        self, experts: Sequence[Sequence[StoredMatrix]], bias: torch.Tensor | None, linear_id: int
    ) -> GroupedWeight:
        """Do `load_weight` for each expert. A `bias` is `[experts, out_features]`."""

    def prefetch_experts(self, weight: GroupedWeight, ids: Activations) -> None:
        """Start to read some experts that will probably be needed soon, if it `streams_experts`."""

    def pack_lora(self, layers: LoRALayers, num_linear_ids: int) -> LoRAHandle:
        """Pack an adapter's LoRA matrices. A fused weight has at most three pairs, on separate outputs."""

    def allocate_kv_cache(self, spec: AttentionSpec, num_blocks: int) -> KVCache:
        """Allocate one layer's paged KV cache, uninitialised."""

    def kv_block_views(self, cache: KVCache) -> list[torch.Tensor]:
        """Return views of everything in a KV cache, each with the block id as its first dimension."""

    def capture_graphs(
        self, layers: LayerStack, hidden_size: int, max_model_len: int, num_directions: int = 0
    ) -> LayerStack:
        """Return `layers`, as CUDA graphs if the backend has them. They must only call these kernels."""

    def build_metadata(self, spans: Sequence[Span]) -> BatchMetadata:
        """Compute once per step what every layer needs: positions, block tables, LoRA segments and scales."""

    def embed(self, weight: PackedWeight, token_ids: Sequence[int]) -> Activations:
        """Look up rows of any weight, with the rounding of its format and without its bias."""

    def gather_rows(self, x: Activations, indices: Sequence[int]) -> Activations:
        """Return `x[indices]`."""

    def concat(self, *parts: Activations) -> Activations:
        """Return slices of activations side by side, each flattened to `[rows, features]`."""

    def rms_norm(self, x: Activations, weight: PackedVector, eps: float) -> Activations:
        """Return the RMS norm of each row."""

    def linear(
        self,
        x: Activations,
        weight: PackedWeight,
        metadata: BatchMetadata,
        residual: Activations | None = None,
    ) -> Activations:
        """Return `x @ weight.T + bias` plus each row's LoRA. Given a `residual`, add to that in place."""

    def glu(self, gate_up: Activations, activation: Activation = SILU) -> Activations:
        """Apply a gated linear unit, whose `gate` and `up` are the two halves of each row."""

    def steer(self, y: Activations, directions: Activations, metadata: BatchMetadata, project: bool) -> None:
        """Apply float32 `[num_directions, features]` to `y` in place and in order, at each row's scales.

        With `project`, that is `y -= scale * d * dot(d, y)`, and otherwise `y += scale * d`.
        """

    def select_experts(
        self, logits: Activations, spec: RoutingSpec, bias: Activations | None = None
    ) -> tuple[Activations, Activations]:
        """Return the ids and weights of each row's experts, best first. A `bias` only sways the choice."""

    def grouped_linear(
        self, x: Activations, weight: GroupedWeight, ids: Activations, metadata: BatchMetadata
    ) -> Activations:
        """Apply the matrices that `ids`, of `[rows, k]`, chooses, with each row's LoRA.

        The result has `rows * k` rows. So may `x`, or else it has one for all of a row's `k` matrices.
        The same `ids` may serve several weights with as many groups, and must not change in between.
        """

    def weighted_sum(self, y: Activations, weights: Activations, residual: Activations | None) -> Activations:
        """Sum each `k` rows of `y` with `[rows, k]` weights. Given a `residual`, add to that in place."""

    def causal_conv(
        self, x: Activations, weights: Activations, state: Activations, metadata: BatchMetadata, silu: bool
    ) -> Activations:
        """Convolve each feature over each sequence's tokens, and with `silu` apply that to the result.

        `weights` is `[taps + 1, features]`, from the oldest token's to the bias. `state` holds the latest
        inputs, as `[slots, taps - 1, features]`.
        """

    def recurrent_scan(
        self,
        qkv: Activations,
        gates: Activations,
        parameters: Activations,
        state: Activations,
        spec: ScanSpec,
        metadata: BatchMetadata,
    ) -> Activations:
        """Run the recurrence of `spec` over each sequence's tokens.

        A row of `gates` has each value head's gate, and under the delta rule then its beta. `parameters` is
        `[3, value heads]`: the rate, `dt_bias` and skip. `state` has a matrix for each slot and value head.
        """

    def attention(
        self,
        qkv: Activations,
        cache: KVCache,
        metadata: BatchMetadata,
        qk_norm: PackedVector | None = None,
        overrides: TokenOverrides = NO_OVERRIDES,
    ) -> Activations:
        """Apply RoPE, write the keys and values to the cache, and run causal attention within each sequence.

        It may overwrite `qkv`. A `qk_norm` overrides the one in the cache's `AttentionSpec`.
        """

    def to_numpy(self, x: Activations) -> NDArray[np.float32]:
        """Return activations on the host, in float32."""

    def from_torch(self, x: torch.Tensor) -> Activations:
        """Return a tensor as activations, which share its memory if it is contiguous."""

    def to_torch(self, x: Activations) -> torch.Tensor:
        """Return activations as a tensor that shares their memory."""

    def rest(self) -> None:
        """Put the kernels' threads to sleep now. Otherwise they poll for work for a few milliseconds."""

    def stats(self) -> dict[str, int]:
        """Return the counters of the expert cache, if there is one."""

    def close(self) -> None:
        """Stop the expert cache's threads, and save which experts were used."""
