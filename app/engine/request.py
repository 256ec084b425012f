"""What the engine is asked to do, and how it answers."""

from dataclasses import dataclass
from typing import Protocol

from app.engine.sampler import Mask, Row, Sampler
from app.engine.scheduler import Sequence
from app.errors import RoundhouseError
from app.kernels.interface import Lora
from app.models.interface import Logits


class Listener(Protocol):
    """Hears how a job goes. It is called on the engine's thread, so it must be quick."""

    def start(self, cached_tokens: int) -> None: ...

    def read_prompt(self, position: int, logits: Logits) -> None:
        """Take the logits after each token from `position` on, if the sequence is `scoring`."""

    def allowed(self) -> Mask | None:
        """The tokens that may come next; None for any."""

    def accept(self, token: int, logits: Row | None) -> bool:
        """Take the next token, and say whether another is wanted."""

    def fail(self, error: RoundhouseError) -> None: ...


@dataclass(eq=False)
class Job:
    sequence: Sequence
    lora: Lora | None
    sampler: Sampler
    listener: Listener
    vocab_size: int | None = None  # of its model, which an adapter may have resized
    reads_logits: bool = True  # or else its listener may get none, which saves fetching them
    started: bool = False
