"""The retry policy: what happens when a replica is lost, or has other weights than a request expects."""

import asyncio
import copy
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from app.errors import (
    LoadError,
    ModelIdentityMismatch,
    ModelUnavailable,
    ReplicaLost,
    RoundhouseError,
    StreamPaused,
)
from app.gateway.backend import Backend
from app.gateway.queue import RequestQueue, Ticket
from app.messages import AdapterFiles, Attempt, Delta, GenerateRequest, Progress, Result, Started, Target
from app.metrics import Meter
from app.registry.state import RegistryClient
from app.registry.view import RegistryView

_RETRYABLE = (ReplicaLost, ModelIdentityMismatch, StreamPaused)
_MAX_LOSSES = 8
# A replica can be one delta ahead of the ingress when it dies, so fewer might not get past what crashed it.
_DELTAS_THAT_SHOW_PROGRESS = 3
_MISMATCH_BACKOFF_S = (0, 0.1, 0.5)
# During a redeploy, a stream that is being resumed may meet several replicas with other weights.
_MAX_RESUME_MISMATCHES, _RESUME_BACKOFF_S = 8, 0.25


@dataclass
class Suspects:
    """Retries the requests that may have crashed one model's replica, one at a time."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    cleared_at: float = 0.0  # when a retried suspect last made progress


class RetryPolicy:
    """Decides whether one request is sent again after a failure, and which weights each attempt expects.

    A request that loses its replica before it has made progress may be what crashed it. Such suspects are
    retried one at a time, so a request that crashes its replica again fails alone.
    """

    def __init__(
        self,
        target: Target,
        backends: Mapping[str, Backend],
        view: RegistryView,
        registry: RegistryClient,
        meter: Meter,
        suspects: Mapping[str, Suspects],
    ) -> None:
        self.owner = view.owner_of(target.model)
        self.backend = backends[self.owner]
        self.attempt = 0
        self.version: int | None = None  # that the latest attempt asked for, if the name was pushed to
        self._requested, self._view, self._registry, self._meter = target, view, registry, meter
        adapter = view.catalog.adapter(target.model)
        is_loaded_by_name = adapter and adapter.origin == "route" and not target.alias
        self._view_at_arrival = copy.copy(view) if is_loaded_by_name else view
        self.pinned: Target | None = None  # once a stream has started
        self._adapter: AdapterFiles | None = None  # of the latest attempt
        self._backoff_s = list(_MISMATCH_BACKOFF_S[:1] if target.fingerprint else _MISMATCH_BACKOFF_S)
        self._losses = self._resume_mismatches = 0
        self._suspects, self._failed_at = suspects[self.owner], 0.0
        self._is_suspect = self._has_turn = self._has_progressed = False

    async def run(self, attempt: Callable[[], AsyncGenerator[Result]]) -> AsyncGenerator[Result]:
        """Yield the items of one attempt after another, until one succeeds or no other may follow."""
        while True:
            try:
                async with aclosing(attempt()) as items:
                    async for item in items:
                        yield item
                return
            except _RETRYABLE as error:
                await self._recover(error)

    def next_target(self) -> Target:
        """Return the target of the next attempt, with its adapter's files and its expected fingerprint.

        The last attempt accepts any base weights, because replicas can differ during a redeploy. The name,
        an adapter's content and a fingerprint that the client pinned are always checked.
        """
        has_retries_left = bool(self._backoff_s)
        target = self.pinned or self._target_view.with_weights(self._requested, has_retries_left)
        self._adapter = target.adapter
        if not self.pinned:
            self.version = self._view.catalog.version_of(target.model)
        return target

    def with_system_prompt(self, request: GenerateRequest) -> GenerateRequest:
        """Add the system prompt of the adapter's version that `next_target` gives at this moment."""
        prompt = self._target_view.with_system_prompt(self._requested.model, request.prompt)
        return replace(request, prompt=prompt)

    def cache_salt(self, request: GenerateRequest) -> str | None:
        """Return the request's salt, joined with the model's if its prefix cache has been reset."""
        salt = self._view.catalog.cache_salts.get(self.owner)
        return f"{salt}:{request.cache_salt or ''}" if salt else request.cache_salt

    @property
    def _target_view(self) -> RegistryView:
        """The view that has the target. A trainer unloads a policy while requests for it still wait."""
        return self._view if self._view.is_servable(self._requested.model) else self._view_at_arrival

    def pin(self, target: Target, started: Started) -> None:
        """Record the weights and steering that a stream has started on. It goes on with those, or ends."""
        self.pinned = replace(
            target,
            fingerprint=started.fingerprint or None,
            steering=started.steering,
            deployment=started.deployment,
        )

    @asynccontextmanager
    async def next_attempt(self) -> AsyncIterator[None]:
        """Enclose an attempt's call to the backend. A suspect first waits for its turn."""
        self._has_progressed = False
        if self._is_suspect:
            self._has_turn = await self._suspects.turn.acquire()
        try:
            yield
            self.record_progress()
        except LoadError:
            await self._check_not_replaced()
            raise
        finally:
            self._end_turn()

    async def _check_not_replaced(self) -> None:
        """Raise a retryable error if the name has other files now. The old ones may have been pruned."""
        if self._adapter and self._adapter.is_pushed:
            with suppress(ModelUnavailable):
                await self._registry.refresh()
            current = self._view.catalog.adapter(name := self._requested.model)
            if not current or current.digest != self._adapter.digest:
                raise ModelIdentityMismatch(f"'{name}' was replaced while the request waited.") from None

    def record_progress(self) -> None:
        """Record that a stream got past the point where it last lost its replica."""
        if self._has_turn:
            self._suspects.cleared_at = time.monotonic()
        self._has_progressed, self._is_suspect = True, False
        self._end_turn()

    def seconds_left(self, timeout: float) -> float | None:
        """Return how long a started stream may still wait for a replica. A paused one has no limit.

        The timeout runs from the failure, and restarts whenever a suspect that was ahead makes progress.
        """
        if not (timeout and self.pinned and self._failed_at):
            return None
        return max(self._failed_at, self._suspects.cleared_at) + timeout - time.monotonic()

    def _end_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self._suspects.turn.release()

    async def _recover(self, error: RoundhouseError) -> None:
        """Return when the next attempt may be sent, or raise if there is to be none."""
        if isinstance(error, StreamPaused):
            self._failed_at = 0
            return
        self.attempt, self._failed_at = self.attempt + 1, time.monotonic()
        if isinstance(error, ReplicaLost):
            self._losses += 1
            if self._is_suspect or self._losses == _MAX_LOSSES:
                raise error
            self._is_suspect = not self._has_progressed
            self._meter.add("failovers", model=self.owner)
        elif self.pinned:
            self._resume_mismatches += 1
            if self._resume_mismatches == _MAX_RESUME_MISMATCHES:
                same = "weights and steering" if self.pinned.steering else "weights"
                raise ModelUnavailable(f"The replica was lost, and no other has the same {same}.") from None
            await asyncio.sleep(_RESUME_BACKOFF_S)
        elif self._backoff_s:  # our view may be stale
            await asyncio.sleep(self._backoff_s.pop(0))
            if self._requested.fingerprint:  # a client's pin is no reason to read an adapter's files again
                await self._registry.refresh()
            else:
                await self._registry.look_up(self._requested.model)
        else:
            raise error


def generate_with_retry(
    request: GenerateRequest, retry: RetryPolicy, queue: RequestQueue, ticket: Ticket
) -> AsyncGenerator[Started | Delta]:
    """Yield one `Started` and then the deltas. After a failover or a pause, it resumes where it was."""
    prompted, release = request, partial(queue.release, ticket)
    progress: dict[int, Progress] = {}
    may_pause = ticket.is_offline or ticket.key is not None  # it can only pause at a delta, so it must stream

    async def attempt() -> AsyncGenerator[Started | Delta]:
        nonlocal prompted
        await queue.acquire(ticket)
        if not retry.pinned:  # a resumed stream keeps its prompt, as it keeps its weights
            prompted = retry.with_system_prompt(request)
        is_overloaded = bool(queue.queued) or (may_pause and not request.stream)
        state = Attempt(retry.attempt, dict(progress), is_overloaded)
        sent = replace(
            prompted,
            stream=request.stream or may_pause,
            target=retry.next_target(),
            cache_salt=retry.cache_salt(request),
            attempt=state,
        )
        try:
            async with retry.next_attempt(), aclosing(retry.backend.generate(sent, release)) as events:
                async with asyncio.timeout(retry.seconds_left(queue.config.max_queue_wait_s)):
                    started = cast(Started, await anext(events))
                queue.start(ticket)
                if not retry.pinned:
                    retry.pin(sent.target, started)
                    yield started
                received = Counter[int]()  # deltas of this attempt, by choice
                async for delta in cast(AsyncIterator[Delta], events):
                    progress.setdefault(delta.choice, Progress()).add(delta)
                    received[delta.choice] += 1
                    if received[delta.choice] == _DELTAS_THAT_SHOW_PROGRESS:
                        retry.record_progress()
                    yield delta
                    is_resumable = started.fingerprint and not delta.finish_reason
                    if is_resumable and queue.pause == "abort":
                        raise ModelUnavailable(f"Model '{retry.owner}' was paused with mode=abort.")
                    if is_resumable and (queue.pause == "keep" or (may_pause and queue.should_pause(ticket))):
                        release()
                        raise StreamPaused("The model is paused, or another request needs the slot.")
        except _RETRYABLE as error:
            if sum(choice.finished for choice in progress.values()) == len(request.prompts) * request.n:
                return
            if progress and retry.pinned and not retry.pinned.fingerprint:  # a remote model sends no ids
                raise ModelUnavailable(error.message) from None
            raise
        except TimeoutError:
            message = "The replica was lost, and none took over within max_queue_wait_s."
            raise ModelUnavailable(message + queue.missing_layers_note()) from None

    return retry.run(attempt)
