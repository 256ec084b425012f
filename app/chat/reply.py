"""One request's answer: it turns tokens into events, decides when to send them and when to end."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from app.chat.text import Detokenizer, StopStrings
from app.errors import RoundhouseError
from app.messages import Delta, FinishReason, Started

Event = Started | Delta | RoundhouseError


@dataclass
class Reply:
    """The engine's listener for one job."""

    fingerprint: str
    prompt_tokens: int
    max_tokens: int
    end_tokens: frozenset[int]
    detokenizer: Detokenizer
    stops: StopStrings
    interval: Callable[[], float]  # seconds between deltas, after the first
    send: Callable[[Event], object]

    _generated: int = 0
    _tokens: list[int] = field(default_factory=list)
    _text: str = ""
    _sent_text_at: float | None = None

    def start(self, cached_tokens: int) -> None:
        self.send(Started(self.fingerprint, self.prompt_tokens, cached_tokens))

    def accept(self, token: int) -> bool:
        self._generated += 1
        self._tokens.append(token)
        if token not in self.end_tokens:
            self._text += self.stops.push(self.detokenizer.push(token))

        if token in self.end_tokens or self.stops.found:
            self._flush("stop")
            return False
        if self._generated == self.max_tokens:
            self._flush("length")
            return False
        if self._sent_text_at is None or time.monotonic() - self._sent_text_at >= self.interval():
            self._flush(None)
        return True

    def fail(self, error: RoundhouseError) -> None:
        self.send(error)

    def _flush(self, finish_reason: FinishReason | None) -> None:
        text = self._text + (self.stops.flush() if finish_reason else "")
        self.send(Delta(text, self._tokens, finish_reason))
        self._tokens, self._text, self._sent_text_at = [], "", time.monotonic()
