"""Admission control: whether a request may wait for a model, and for how long."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from app.config import GeneratorConfig, QueueConfig, name_layers
from app.errors import ModelUnavailable, Overloaded, QueueTimeout, RoundhouseError
from app.gateway.backend import OnStart
from app.gateway.dispatch import Dispatcher, Ticket
from app.registry.state import ModelState

_UNAVAILABLE_PHASES = ("failed", "unloading", "unloaded")


@dataclass(eq=False)
class _Waiter:
    """The wait of a request that has been admitted and that no replica has started yet."""

    timeout: asyncio.Timeout
    rejection: RoundhouseError | None = None  # set if it was evicted from the queue


class AdmissionController:
    """Limits the requests that one ingress replica has open with one deployment, and how long they wait.

    Its `dispatcher` decides when an admitted request goes to Ray. A batch's lines take no place in the queue,
    and wait for as long as the model can still answer.
    """

    def __init__(self, name: str, config: QueueConfig, state: ModelState) -> None:
        self.max_queue_wait_s = config.max_queue_wait_s or None
        self.dispatcher = Dispatcher()
        self._name, self._config, self._state = name, config, state
        self._ingress_replicas = 1  # the limits are divided among them
        self._admitted: dict[Ticket, None] = {}  # the live requests
        self._waiters: dict[Ticket, _Waiter] = {}  # oldest first
        self.update(state)

    @property
    def running(self) -> int:
        """The live requests that have a slot. A replica may be at work a moment before the state shows it."""
        started = sum(ticket.dispatched.is_set() for ticket in self._admitted.keys() - self._waiters.keys())
        slots = self._state.replicas * self._state.max_ongoing
        return max(started, min(self.dispatcher.live_dispatched, slots))

    @property
    def queued(self) -> int:
        return len(self._admitted) - self.running

    @property
    def missing_layers(self) -> tuple[str, ...]:
        """The layers of a pipeline that no stage has loaded: all of them, until a replica reports."""
        stages = self._config.pipeline_stages if isinstance(self._config, GeneratorConfig) else []
        if not stages or self._state.phase not in ("loading", "sleeping"):
            return ()
        every = tuple(name_layers(stage.span) for stage in stages if stage.span) or ("all",)
        return self._state.missing_layers or every

    def missing_layers_note(self) -> str:
        """A sentence for the end of an error message, if any layers are missing."""
        return f" Missing layers: {', '.join(self.missing_layers)}." if self.missing_layers else ""

    def update(self, state: ModelState, ingress_replicas: int = 1, live_elsewhere: int = 0) -> None:
        """Apply a new state. The waiters' timeouts restart if the model has become ready, or ceased to be."""
        previous_timeout = self._timeout
        self._state, self._ingress_replicas = state, ingress_replicas
        if self._timeout != previous_timeout:
            for ticket, waiter in self._waiters.items():
                if not waiter.timeout.expired() and not waiter.rejection:
                    waiter.timeout.reschedule(self._deadline(ticket))
        self.dispatcher.update(max(state.replicas, 1) * state.max_ongoing, ingress_replicas, live_elsewhere)

    @asynccontextmanager
    async def admit(self, ticket: Ticket) -> AsyncIterator[OnStart]:
        """Admit a request or raise. The block times out unless it calls the yielded function in time."""
        if self._state.phase in _UNAVAILABLE_PHASES:
            raise self._unavailable_error()
        if not ticket.is_batch:
            self._make_room(ticket)
            self._admitted[ticket] = None
        waiter = self._waiters[ticket] = _Waiter(asyncio.timeout_at(self._deadline(ticket)))

        def on_start() -> None:
            self.dispatcher.mark_started(ticket)
            if ticket in self._waiters and not waiter.timeout.expired():
                del self._waiters[ticket]
                waiter.timeout.reschedule(None)

        self.dispatcher.add(ticket)
        try:
            async with waiter.timeout:
                await ticket.dispatched.wait()
                yield on_start
        except TimeoutError:
            raise waiter.rejection or self._unavailable_error() from None
        finally:
            self._waiters.pop(ticket, None)
            self._admitted.pop(ticket, None)
            self.dispatcher.remove(ticket)

    def _make_room(self, ticket: Ticket) -> None:
        """Raise if there is no place for a request."""
        if (
            not self._config.queue
            and sum(each.model == ticket.model for each in self._admitted) >= ticket.limit
        ):
            raise self._overloaded_error()
        if len(self._admitted) >= self._capacity and not (
            self._evict_for(ticket) or self._is_owed_slot(ticket)
        ):
            raise self._overloaded_error()

    def _evict_for(self, ticket: Ticket) -> bool:
        """Reject the newest waiter of a key with more requests, or else of the same key's busier model."""
        waiters = {t: w for t, w in reversed(self._waiters.items()) if not t.is_batch}
        tickets = [t for t in self._admitted if not (t in waiters and waiters[t].rejection)]
        by_key = Counter(each.key for each in tickets)
        by_model = Counter((each.key, each.model) for each in tickets)

        def has_more(other: Ticket) -> bool:
            if other.key != ticket.key:
                return by_key[other.key] > by_key[ticket.key] + 1
            return by_model[other.key, other.model] > by_model[ticket.key, ticket.model] + 1

        open_waits = [
            t for t, w in waiters.items() if not w.rejection and not w.timeout.expired() and has_more(t)
        ]
        victim = max(open_waits, key=lambda t: (by_key[t.key], by_model[t.key, t.model]), default=None)
        if victim is None or not self.queued:
            return False
        waiters[victim].rejection = self._overloaded_error()
        waiters[victim].timeout.reschedule(0)
        return True

    def _is_owed_slot(self, ticket: Ticket) -> bool:
        """Whether a key has no request while another has several. None may be waiting to be evicted."""
        by_key = Counter(each.key for each in self._admitted)
        return ticket.key not in by_key and max(by_key.values(), default=0) > 1

    @property
    def _capacity(self) -> float:
        state = self._state
        if self._config.queue:
            return (state.replicas * state.max_ongoing + state.max_queued) / self._ingress_replicas
        # Without a queue, requests may still wait for the first replica: nothing else would wake it.
        slots = state.replicas * state.max_ongoing or min(state.max_ongoing, state.max_queued)
        return slots / self._ingress_replicas

    @property
    def _timeout(self) -> tuple[str, float | None]:
        """The name and the seconds of the timeout that applies now. None is no limit."""
        if self._state.phase in _UNAVAILABLE_PHASES:
            return "unavailable", 0
        if self._state.phase == "ready":
            return "max_queue_wait_s", self.max_queue_wait_s
        return "cold_start_timeout_s", self._config.cold_start_timeout_s or None

    def _deadline(self, ticket: Ticket) -> float | None:
        _, seconds = self._timeout
        if seconds is None or (ticket.is_batch and seconds):
            return None
        return asyncio.get_running_loop().time() + seconds

    def _overloaded_error(self) -> Overloaded:
        message = f"Model '{self._name}' is overloaded: {self.running} running, {self.queued} queued."
        return Overloaded(message, running=self.running, queued=self.queued)

    def _unavailable_error(self) -> RoundhouseError:
        if self._state.phase == "failed":
            return ModelUnavailable(f"Model '{self._name}' failed to load: {self._state.error}")
        if self._state.phase in _UNAVAILABLE_PHASES:
            return ModelUnavailable(f"Model '{self._name}' was unloaded. /v1/load_model brings it back.")
        setting, seconds = self._timeout
        if note := self.missing_layers_note():
            return ModelUnavailable(
                f"Model '{self._name}' lacks stages, which did not come within {setting} ({seconds} s).{note}"
            )
        return QueueTimeout(f"Model '{self._name}' did not start the request within {setting} ({seconds} s).")
