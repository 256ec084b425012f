"""The metrics of one request: its outcome, its tokens and its latency."""

import time
from collections.abc import AsyncIterator
from typing import Self

from app.errors import RemoteError, RoundhouseError, http_status
from app.messages import Classification, Delta, Embeddings, Scores, Started
from app.metrics import Meter


class RequestMeter:
    """A context manager that records one request. Its outcome is `cancelled` unless it succeeds or fails."""

    def __init__(self, meter: Meter, name: str) -> None:
        self._meter, self._name = meter, name
        self._arrival, self._outcome = time.monotonic(), "cancelled"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        outcome = _outcome_of(error) if isinstance(error, Exception) else self._outcome
        self._meter.add("requests", model=self._name, outcome=outcome)

    def record_result(self, result: object) -> None:
        """Record the success of a request that has a single result."""
        self._record_success()
        if isinstance(result, Embeddings | Scores | Classification):
            self._add("prompt_tokens", result.tokens)

    def record_first_token(self, started: Started) -> None:
        self._observe("time_to_first_token_seconds", time.monotonic() - self._arrival)
        self._add("prompt_tokens", started.prompt_tokens)
        self._add("cached_tokens", started.cached_tokens)

    async def record_deltas(self, first: Delta, rest: AsyncIterator[Delta]) -> AsyncIterator[Delta]:
        """Pass a generation's deltas on, and count their tokens."""
        began, later_tokens = time.monotonic(), 0
        try:
            self._count_tokens(first)
            yield first
            async for delta in rest:
                later_tokens += self._count_tokens(delta)
                yield delta
        except Exception as error:  # a streaming route turns it into an event, so `__exit__` never sees it
            self._outcome = _outcome_of(error)
            raise
        self._record_success()
        if later_tokens:
            self._observe("time_per_token_seconds", (time.monotonic() - began) / later_tokens)

    def _record_success(self) -> None:
        self._outcome = "ok"
        self._observe("request_seconds", time.monotonic() - self._arrival)

    def _count_tokens(self, delta: Delta) -> int:
        totals = delta.totals
        generated = totals.generated if totals else len(delta.token_ids)
        self._add("generated_tokens", generated)
        self._add("cached_tokens", totals.cached if totals else delta.cached_tokens)
        if totals:
            self._add("prompt_tokens", totals.prompt)
        return generated

    def _add(self, family: str, amount: float) -> None:
        self._meter.add(family, amount, model=self._name)

    def _observe(self, family: str, seconds: float) -> None:
        self._meter.observe(family, seconds, model=self._name)


def _outcome_of(error: Exception) -> str:
    """The `outcome` label of a failure. A remote server's codes are unbounded, so they share one label."""
    if isinstance(error, RemoteError):
        return "remote_error"
    return http_status(error)[1] if isinstance(error, RoundhouseError) else "internal_error"
