"""A request to the engine core, and the listener that receives its output."""

from dataclasses import dataclass
from typing import Protocol

from app.engine.prompt_images import PromptImages
from app.engine.sampler import LogitsRow, Sampler, TokenMask
from app.engine.sequence import Sequence
from app.errors import RoundhouseError
from app.models.interface import Logits


class RequestListener(Protocol):
    """The receiver of one request's output, which in a server is an `OutputProcessor`.

    It is called on the engine's thread, so it must be quick.
    """

    def on_start(self, cached_tokens: int) -> None:
        """Take the length of the prefix cache hit, when the request is first scheduled."""

    def on_prompt_logits(self, position: int, logits: Logits) -> None:
        """Take the logits after each prompt token from `position` on, if the sequence asks for them."""

    def next_mask(self) -> TokenMask | None:
        """Return the tokens that may be sampled next, or None if any may."""

    def on_token(self, token: int, logits: LogitsRow | None) -> bool:
        """Take the next token, and return whether another is wanted."""

    def on_error(self, error: RoundhouseError) -> None: ...


@dataclass(eq=False)
class EngineRequest:
    """One sequence to generate, with its sampler and the listener for its tokens."""

    sequence: Sequence
    sampler: Sampler
    listener: RequestListener
    vocab_size: int | None = None  # an adapter may have resized the vocabulary
    needs_logits: bool = True  # if not, its listener gets None, which saves copying them from the GPU
    images: PromptImages | None = None
    started: bool = False
