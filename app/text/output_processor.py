"""One choice of an answer: it turns tokens into events, decides when to send them and when to end."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from app.engine.sampler import LogitsRow, TokenMask
from app.errors import RoundhouseError
from app.messages import Delta, FinishReason, Logprob
from app.models.interface import Logits
from app.text.detokenizer import Detokenizer
from app.text.guide import Guide
from app.text.logprobs import Scorer
from app.text.parser import Parser


@dataclass(frozen=True)
class Admitted:
    choice: int
    cached_tokens: int


Event = Admitted | Delta | RoundhouseError


@dataclass
class Reply:
    """The engine's listener for one job."""

    choice: int
    prompt: list[int]
    echo: str | None
    max_tokens: int
    end_tokens: frozenset[int]
    detokenizer: Detokenizer
    parser: Parser
    guide: Guide
    scorer: Scorer | None
    interval: Callable[[], float]  # seconds between deltas, after the first
    send: Callable[[Event], object]

    _generated: int = 0
    _thought: int = 0  # tokens
    _thought_sent: int = 0
    _tokens: list[int] = field(default_factory=list)
    _logprobs: list[Logprob] = field(default_factory=list)
    _sent_at: float | None = None

    def on_start(self, cached_tokens: int) -> None:
        self.send(Admitted(self.choice, cached_tokens))

    def on_prompt_logits(self, position: int, logits: Logits) -> None:
        if self.scorer and not self._generated:
            del self._logprobs[position + 1 if position else 0 :]  # after preemption, it starts again
            rows = [*logits] if position else [None, *logits]
            self._logprobs += map(self.scorer.score, self.prompt[len(self._logprobs) :], rows)

    def next_mask(self) -> TokenMask | None:
        self._watch_thought()
        return self.guide.allowed()

    def replay(self, tokens: list[int]) -> None:
        """Come to where another replica was after it had sent `tokens`, and send nothing."""
        for token in tokens:
            self._watch_thought()
            self._read(token)
        self.parser.take()
        self._thought_sent = self._thought

    def on_token(self, token: int, logits: LogitsRow | None) -> bool:
        if self.echo is not None and not self._generated:
            self.send(Delta(self.echo, [], choice=self.choice, logprobs=tuple(self._logprobs)))
            self._logprobs = []
        if self.max_tokens == 0:
            return self._finish("length")

        self._tokens.append(token)
        self._read(token)
        if token in self.end_tokens:
            return self._finish("stop")
        if self.scorer:
            self._logprobs.append(self.scorer.score(token, logits))

        if self.parser.stops.found or self.guide.complete:
            return self._finish("stop")
        if self._generated == self.max_tokens:
            return self._finish("length")
        if self._sent_at is None or time.monotonic() - self._sent_at >= self.interval():
            self._flush(None)
        return True

    def on_error(self, error: RoundhouseError) -> None:
        self.send(error)

    def _watch_thought(self) -> None:
        if self.parser.thinking:
            self.guide.watch_thought(self._thought, self.detokenizer.waiting)

    def _read(self, token: int) -> None:
        self._generated += 1
        self._thought += self.parser.thinking
        if token not in self.end_tokens:
            self.guide.advance(token)
            self.parser.push(self.detokenizer.push(token))

    def _finish(self, reason: FinishReason) -> bool:
        self.parser.finish()
        if self.parser.stops.found:
            reason = "stop"
        elif reason == "stop" and self.parser.called:
            reason = "tool_calls"
        self._flush(reason)
        return False

    def _flush(self, finish_reason: FinishReason | None) -> None:
        parts = self.parser.take()
        delta = Delta(
            parts.text,
            self._tokens,
            finish_reason,
            self.choice,
            reasoning=parts.reasoning,
            calls=parts.calls,
            logprobs=tuple(self._logprobs),
            stop_string=self.parser.stops.match,
            reasoning_tokens=self._thought - self._thought_sent,
        )
        self.send(delta)
        self._tokens, self._logprobs, self._thought_sent = [], [], self._thought
        self._sent_at = time.monotonic()
