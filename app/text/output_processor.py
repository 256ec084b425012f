"""Turns sampled tokens into the deltas that a client receives, and decides when an output ends."""

import pickle
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.errors import RoundhouseError
from app.messages import Delta, FinishReason, Logprob, PackedLogprobs
from app.models.interface import Logits, check_finite
from app.text.detokenizer import IncrementalDetokenizer
from app.text.output_parser import OutputParser
from app.text.token_masker import TokenMasker


@dataclass(frozen=True)
class ChoiceScheduled:
    """The event that a choice has joined the batch, with the length of its prefix cache hit."""

    choice: int
    cached_tokens: int


OutputEvent = ChoiceScheduled | Delta | RoundhouseError
# From a token's logits, the output before it, its mask and itself, to the logits that it was sampled from.
LogitsProcessor = Callable[
    [NDArray[np.float32], list[int], NDArray[np.bool_] | None, int], NDArray[np.floating]
]


@dataclass(frozen=True)
class LogprobsCalculator:
    """Computes a token's logprob, and those of its likeliest alternatives, from a row of logits."""

    token_bytes: Sequence[bytes]
    num_top_logprobs: int
    with_ranks: bool = False

    def compute(self, token: int, logits: NDArray[Any] | None) -> Logprob:
        """Return a token's logprob and the top ones in its place. A prompt's first token has no logits."""
        if logits is None:
            return Logprob(self.token_bytes[token], None, token_id=token)
        check_finite(logits)
        shifted = logits - logits.max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
        count = min(self.num_top_logprobs, len(logits))
        best = sorted(np.argpartition(logprobs, -count)[-count:] if count else [], key=lambda i: -logprobs[i])
        top = tuple(
            Logprob(self.token_bytes[i], float(logprobs[i]), (), int(i), rank)
            for rank, i in enumerate(best, 1)
        )
        rank = 1 + int((logprobs > logprobs[token]).sum()) if self.with_ranks else 0
        return Logprob(self.token_bytes[token], float(logprobs[token]), top, token, rank)


@dataclass
class PromptScorer:
    """Collects the logprobs of a prompt's tokens, from the logits of its prefill chunks."""

    calculator: LogprobsCalculator
    tokens: list[int]
    _entries: list[bytes] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return len(self._entries) == len(self.tokens)

    @property
    def logprobs(self) -> PackedLogprobs:
        return PackedLogprobs(tuple(self._entries))

    def add(self, position: int, logits: Logits) -> None:
        del self._entries[position + 1 if position else 0 :]  # preemption restarts the prefill
        rows = [*logits] if position else [None, *logits]
        self._entries += map(
            pickle.dumps, map(self.calculator.compute, self.tokens[len(self._entries) :], rows)
        )


@dataclass(frozen=True)
class PromptOutputs:
    """What a choice sends about its prompt, before its first token."""

    echo_text: str | None = None
    echo_scorer: PromptScorer | None = None
    token_ids: tuple[int, ...] = ()
    scorer: PromptScorer | None = None  # for `prompt_logprobs`

    @property
    def scorers(self) -> list[PromptScorer]:
        """Those that still need logits. A prompt's choices share them, and only the first scores it."""
        return [scorer for scorer in (self.echo_scorer, self.scorer) if scorer and not scorer.is_complete]

    def delta(self, choice: int) -> Delta | None:
        if self == PromptOutputs():
            return None
        return Delta(
            self.echo_text or "",
            [],
            choice=choice,
            logprobs=self.echo_scorer.logprobs if self.echo_scorer else (),
            prompt_token_ids=self.token_ids,
            prompt_logprobs=self.scorer.logprobs if self.scorer else (),
        )


@dataclass(frozen=True)
class StopConditions:
    """What ends a choice, apart from its stop strings and its grammar."""

    max_tokens: int
    min_tokens: int
    eos_tokens: frozenset[int]
    stop_tokens: frozenset[int]  # the request's own
    shows_stop_token: bool
    special_in_stops: dict[int, str]  # the special tokens that give no text, but that a stop string has


@dataclass
class OutputProcessor:
    """Detokenizes and parses the tokens of one choice, checks its stop conditions, and sends its deltas.

    It is the listener of the choice's `EngineRequest`, so it runs on the engine core's thread. It cannot wait
    for the event loop, because the mask for the next token depends on the text parsed so far.
    """

    choice: int
    prompt: PromptOutputs
    stops: StopConditions
    detokenizer: IncrementalDetokenizer
    parser: OutputParser
    masker: TokenMasker
    logprobs: LogprobsCalculator | None
    stream_interval: float  # the least seconds between deltas, after the first
    send: Callable[[OutputEvent], object]
    process_logits: LogitsProcessor | None = None  # None: logprobs are of the raw logits

    _output_tokens: list[int] = field(default_factory=list)
    _mask: NDArray[np.bool_] | None = None  # of the next token
    _num_reasoning_tokens: int = 0
    _num_reasoning_tokens_sent: int = 0
    _unsent_tokens: list[int] = field(default_factory=list)
    _unsent_logprobs: list[Logprob] = field(default_factory=list)
    _sent_at: float | None = None

    def on_start(self, cached_tokens: int) -> None:
        self.send(ChoiceScheduled(self.choice, cached_tokens))

    def on_prompt_logits(self, position: int, logits: Logits) -> None:
        """Compute prompt logprobs from the logits of the prefill chunk that starts at `position`."""
        for scorer in self.prompt.scorers if not self._output_tokens else ():
            scorer.add(position, logits)

    def next_mask(self) -> NDArray[np.bool_] | None:
        """Return the mask of tokens that may be sampled next, or None if any may."""
        self._enforce_reasoning_budget()
        self._mask = self.masker.next_mask()
        return self._mask

    def on_token(self, token: int, logits: NDArray[np.float32] | None) -> bool:
        """Process a sampled token, and return whether another is wanted."""
        if not self._output_tokens and (about_prompt := self.prompt.delta(self.choice)):
            self.send(about_prompt)
        if self.stops.max_tokens == 0:
            return self._finish("length")

        if self.logprobs and logits is not None:
            process = self.process_logits
            scores = process(logits, self._output_tokens, self._mask, token) if process else logits
            self._unsent_logprobs.append(self.logprobs.compute(token, scores))
        self._unsent_tokens.append(token)
        self._advance(token)

        if token in self.stops.eos_tokens or token in self.stops.stop_tokens:
            return self._finish("stop")
        if self.parser.stop_checker.stopped or self.masker.is_terminated:
            return self._finish("stop")
        if len(self._output_tokens) == self.stops.max_tokens:
            return self._finish("length")
        if self._sent_at is None or time.monotonic() - self._sent_at >= self.stream_interval:
            self._send_delta(None)
        return True

    def on_error(self, error: RoundhouseError) -> None:
        self.send(error)

    def replay(self, tokens: list[int]) -> None:
        """Rebuild the state of a lost replica from the `tokens` that it sent, without sending them again."""
        for token in tokens:
            self._enforce_reasoning_budget()
            self._advance(token)
        self.parser.take()
        self._num_reasoning_tokens_sent = self._num_reasoning_tokens

    def _enforce_reasoning_budget(self) -> None:
        if self.parser.in_reasoning:
            self.masker.enforce_budget(self._num_reasoning_tokens, self.detokenizer.has_partial_character)

    def _advance(self, token: int) -> None:
        """Count a token, and pass it to the grammar, the detokenizer and the parser."""
        self._output_tokens.append(token)
        self._num_reasoning_tokens += self.parser.in_reasoning
        self.parser.checks_stops = len(self._output_tokens) >= self.stops.min_tokens
        if token in self.stops.eos_tokens or token in self.stops.stop_tokens:
            self.parser.push(self.detokenizer.push(token) if self.stops.shows_stop_token else "")
            return
        self.masker.accept_token(token)
        only_for_stops = "" if self.parser.in_reasoning else self.stops.special_in_stops.get(token, "")
        self.parser.push(self.detokenizer.push(token) + only_for_stops)

    def _finish(self, reason: FinishReason) -> bool:
        """Send the last delta, and return False for `on_token` to return."""
        self.parser.finish()
        if self.parser.stop_checker.stopped:
            reason = "stop"
        elif reason == "stop" and self.parser.has_tool_calls:
            reason = "tool_calls"
        self._send_delta(reason)
        return False

    def _send_delta(self, finish_reason: FinishReason | None) -> None:
        parsed, last_token = self.parser.take(), next(reversed(self._unsent_tokens), None)
        delta = Delta(
            parsed.content,
            self._unsent_tokens,
            finish_reason,
            self.choice,
            reasoning=parsed.reasoning,
            calls=parsed.tool_calls,
            logprobs=tuple(self._unsent_logprobs),
            stop_string=self.parser.stop_checker.stop_string,
            stop_token=last_token if last_token in self.stops.stop_tokens else None,
            reasoning_tokens=self._num_reasoning_tokens - self._num_reasoning_tokens_sent,
        )
        self.send(delta)
        self._unsent_tokens, self._unsent_logprobs = [], []
        self._num_reasoning_tokens_sent, self._sent_at = self._num_reasoning_tokens, time.monotonic()
