"""The metrics, the usage and the record of one call to a model: its outcome, tokens and latency."""

import time
from collections.abc import AsyncIterator, Callable
from typing import Any, Self

from app.errors import RemoteError, RoundhouseError, http_status, is_outage
from app.gateway.retry import RetryPolicy
from app.messages import ChatPrompt, Delta, EncoderResult, GenerateRequest, Started, UnaryRequest
from app.metrics import Meter
from app.registry.context import current_request
from app.registry.request_record import RequestRecord
from app.registry.usage import Usage

REFUSED = "refused"  # an alias's outcome for a request that was itself at fault
_REMOTE_REFUSALS = (400, 413, 422)  # a remote server's 401 or 404 is the fault of our config, not the client
_OPERATIONS = {"embedder": "embeddings", "reranker": "rerank", "router": "classify", "generator": "tokenize"}


def usage_of(result: object) -> Usage | None:
    """The usage of a request that has a single result. Tokenizing has none."""
    return Usage(1, result.tokens) if isinstance(result, EncoderResult) else None


class RequestMeter:
    """A context manager that records one request. Its outcome is `cancelled` unless it succeeds or fails."""

    def __init__(
        self,
        meter: Meter,
        request: GenerateRequest | UnaryRequest[Any],
        record: RequestRecord,
        retry: RetryPolicy,
    ) -> None:
        self._meter, self._name, self._alias = meter, request.target.model, request.target.alias
        self._record, self._retry = record, retry
        record.operation, record.model = _operation_of(request), self._name
        record.pass_through(self._name)
        self._arrival, self._outcome = time.monotonic(), "cancelled"
        self._error: Exception | None = None
        self._charge: Callable[[Usage], None] | None = None
        self._is_live = not current_request().is_offline  # an offline request's latency means nothing
        self._is_remote = False
        self._awaits_remote = False  # whether a remote server has the request, and may still refuse it
        self._uncounted_deltas = 0  # of a remote model, which gives its counts only at the end

    def __enter__(self) -> Self:
        self._record.enter("queue")
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        failure = error if isinstance(error, Exception) else self._error
        outcome = outcome_of(failure) if failure else self._outcome
        self._meter.add("requests", model=self._name, outcome=outcome)
        record = self._record
        record.outcome, record.version, record.retries = outcome, self._retry.version, self._retry.attempt
        if self._outcome != "ok":
            record.enter("reply")
        if self._alias:
            outcome = REFUSED if _is_clients_fault(failure) else outcome
            self._meter.add("alias_requests", alias=self._alias, target=self._name, outcome=outcome)
        if self._awaits_remote and not failure:  # the client left before the first token
            self._count(Usage(requests=1))
        if self._uncounted_deltas:  # each delta held at least one token
            self._count(Usage(completion_tokens=self._uncounted_deltas))

    def record_result(self, result: object) -> None:
        """Record the success of a request that has a single result."""
        self._record_success()
        if isinstance(result, EncoderResult):
            self._record.fingerprint = result.fingerprint
        if usage := usage_of(result):
            self._record.usage += usage
            self._add("prompt_tokens", usage.prompt_tokens)

    def record_start(self, started: Started, charge: Callable[[Usage], None]) -> None:
        """Record that a generation has a slot. From here on, `charge` gets its usage as it arises."""
        self._charge, self._record.fingerprint = charge, started.fingerprint or None
        self._record.version = self._retry.version
        for phase, seconds_ago in started.timeline:
            self._record.enter(phase, seconds_ago)
        self._is_remote = self._awaits_remote = not started.fingerprint
        if not self._is_remote:
            self._count(Usage(1, started.prompt_tokens, started.cached_tokens))

    def record_first_token(self, first: Delta) -> None:
        self._record.enter("decode")
        self._observe("time_to_first_token_seconds", time.monotonic() - self._arrival)
        if self._awaits_remote:
            self._awaits_remote = False
            self._count(Usage(requests=1))
        self._count_tokens(first)

    async def record_deltas(
        self, first: Delta, rest: AsyncIterator[Delta], check: Callable[[], None]
    ) -> AsyncIterator[Delta]:
        """Pass a generation's deltas on, and count their tokens. `check` may raise to end it."""
        began, later_tokens = time.monotonic(), 0
        try:
            yield first
            async for delta in rest:
                later_tokens += self._count_tokens(delta)
                check()
                yield delta
        except Exception as error:  # a streaming route turns it into an event, so `__exit__` never sees it
            self._error = error
            raise
        self._record_success()
        if later_tokens:
            self._observe("time_per_token_seconds", (time.monotonic() - began) / later_tokens)

    def _record_success(self) -> None:
        self._record.enter("reply")
        self._outcome, seconds = "ok", time.monotonic() - self._arrival
        self._observe("request_seconds", seconds)
        if self._alias and self._is_live:
            self._meter.observe("alias_request_seconds", seconds, alias=self._alias, target=self._name)

    def _count_tokens(self, delta: Delta) -> int:
        if delta.finish_reason:
            self._record.finish_reasons.append(delta.finish_reason)
        if totals := delta.totals:
            usage, self._uncounted_deltas = Usage(0, totals.prompt, totals.cached, totals.generated), 0
        else:
            usage = Usage(0, 0, delta.cached_tokens, len(delta.token_ids))
            self._uncounted_deltas += self._is_remote and bool(delta.text or delta.reasoning or delta.calls)
        self._count(usage)
        return usage.completion_tokens

    def _count(self, usage: Usage) -> None:
        assert self._charge
        self._charge(usage)
        self._record.usage += usage
        self._add("generated_tokens", usage.completion_tokens)
        self._add("cached_tokens", usage.cached_tokens)
        self._add("prompt_tokens", usage.prompt_tokens)

    def _add(self, family: str, amount: float) -> None:
        self._meter.add(family, amount, model=self._name)

    def _observe(self, family: str, seconds: float) -> None:
        if self._is_live:
            self._meter.observe(family, seconds, model=self._name)


def _operation_of(request: GenerateRequest | UnaryRequest[Any]) -> str:
    if isinstance(request, GenerateRequest):
        return "chat" if isinstance(request.prompt, ChatPrompt) else "text_completion"
    return _OPERATIONS[request.kind]


def outcome_of(error: Exception) -> str:
    """The `outcome` label of a failure. A remote server's codes are unbounded, so they share one label."""
    if isinstance(error, RemoteError):
        return "remote_error"
    return http_status(error)[1] if isinstance(error, RoundhouseError) else "internal_error"


def _is_clients_fault(error: Exception | None) -> bool:
    if isinstance(error, RemoteError):
        return error.status in _REMOTE_REFUSALS
    return isinstance(error, RoundhouseError) and not is_outage(error)
