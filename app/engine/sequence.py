"""A request's tokens and its progress through the KV cache: all that the scheduler knows about it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from app.kernels.interface import LoRAHandle, Span


class PrefixCacheKey(NamedTuple):
    """What, besides their tokens, two sequences must have in common to share KV."""

    fingerprint: str  # of the base model and any adapter
    salt: str | None = None  # keeps tenants apart
    extra_keys: tuple[object, ...] = ()  # whatever else changes the KV; each is hashed by its `repr`


@dataclass(eq=False)
class ImageSpan:
    """The positions from the first to the last token of one tile of an image."""

    key: bytes  # a hash of the tile, which is a part of its blocks' hashes
    start: int
    end: int
    is_bidirectional: bool = False  # if so, a batch must compute all that is left of it, or none
    features: Any = None  # the tower's output, from when it is ready until the tokens are computed


@dataclass(eq=False)
class Sequence:
    """The tokens of one request, and how many of them have their KV.

    The tokens fall into three runs: computed, in flight (in a batch that has not finished) and pending. Only
    the `KVCacheManager` changes the block tables, the block hashes and the number of computed tokens.
    """

    tokens: list[int]  # the prompt, then what has been generated
    cache_key: PrefixCacheKey
    max_length: int  # of prompt and output together
    lora: LoRAHandle | None = None
    steering: tuple[float, ...] = ()  # see `Span.steering`
    num_scored_tokens: int = 0  # the prompt's length if its logprobs are wanted
    priority: int = 0  # lower is sooner
    images: tuple[ImageSpan, ...] = ()
    arrival: int = 0  # the scheduler numbers sequences as they come
    num_computed_tokens: int = 0
    num_in_flight_tokens: int = 0  # draft tokens included
    num_restorable_tokens: int = 0  # how many leading tokens the disk cache may have
    epoch: int = 0  # a batch that was scheduled in an earlier epoch is ignored when it finishes
    block_table: list[int] = field(default_factory=list)
    window_table: list[int] = field(default_factory=list)  # if sliding-window layers have their own blocks
    block_hashes: list[bytes] = field(default_factory=list)  # of its full blocks

    def span(self, start: int, length: int, state_slots: list[int]) -> Span:
        """Return what the model needs in order to compute `length` tokens from position `start`."""
        return Span(start, length, self.block_table, self.lora, self.window_table, state_slots, self.steering)

    @property
    def num_pending_tokens(self) -> int:
        """How many tokens are yet to be scheduled. It is 1 for a sequence that is ready to decode."""
        return len(self.tokens) - self.num_computed_tokens - self.num_in_flight_tokens

    def chunk_length(self, wanted: int) -> int:
        """Return how many pending tokens to compute instead of `wanted`, to split no bidirectional image."""
        start = self.num_computed_tokens + self.num_in_flight_tokens
        for image in self.images:
            if wanted and image.is_bidirectional and image.start < start + wanted < image.end:
                return (image.start if image.start > start else image.end) - start
        return wanted

    @property
    def num_remaining_tokens(self) -> int:
        """How many more tokens it may generate."""
        return self.max_length - len(self.tokens)

    @property
    def needs_prompt_logits(self) -> bool:
        return len(self.tokens) <= self.num_scored_tokens

    @property
    def num_reusable_tokens(self) -> int:
        """How many tokens may come from a cache. No cache has logits, so the last token never does."""
        return 0 if self.needs_prompt_logits else len(self.tokens) - 1

    @property
    def is_running(self) -> bool:
        return bool(self.block_table)

    @property
    def is_restoring(self) -> bool:
        """Whether its prefill should wait for blocks from the disk cache."""
        return self.num_computed_tokens < self.num_restorable_tokens

    @property
    def awaits_images(self) -> bool:
        """Whether its prefill should wait for the vision tower."""
        return any(image.features is None and image.end > self.num_computed_tokens for image in self.images)
