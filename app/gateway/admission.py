"""Admission control: whether a request may wait for a model, and for how long."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from app.config import GeneratorConfig, QueueConfig, name_layers
from app.errors import ModelUnavailable, Overloaded, QueueTimeout, RoundhouseError
from app.gateway.backend import OnStart
from app.registry.state import ModelState

# One adapter may dispatch this many requests for each of the deployment's slots. Ray's queue is first come,
# first served, so the rest of a flood waits here, and another adapter's request is never far from the front.
FAIR_SHARE = 1.5
# For so long after a request with a priority, all requests wait here for a slot, so that they can be sorted.
_PRIORITY_MEMORY_S = 300
_UNAVAILABLE_PHASES = ("failed", "unloading", "unloaded")


@dataclass(eq=False)
class _Waiter:
    """A request that has been admitted and that no replica has started yet."""

    model: str | None
    limit: int | None  # the model's `max_concurrent_requests` on this ingress replica
    timeout: asyncio.Timeout
    priority: int = 0  # lower is sooner
    dispatched: asyncio.Event = field(default_factory=asyncio.Event)  # set once it may go to Ray
    rejection: RoundhouseError | None = None  # set if it was evicted from the queue


class AdmissionController:
    """Limits the requests that one ingress replica has open with one deployment.

    An admitted request is dispatched to Ray's queue at once, where the autoscaler can see it, unless its
    model already has its fair share there. The models are a generator's base and its adapters.
    """

    def __init__(self, name: str, config: QueueConfig, state: ModelState) -> None:
        self.max_queue_wait_s = config.max_queue_wait_s or None
        self._name, self._config, self._state = name, config, state
        self._ingress_replicas = 1  # the limits are divided among them
        self._admitted: Counter[str | None] = Counter()  # by model
        self._dispatched: Counter[str | None] = Counter()
        self._waiters: dict[_Waiter, None] = {}  # oldest first
        self._prioritize_until = 0.0

    @property
    def running(self) -> int:
        """The requests that have a slot. A replica may be at work a moment before the state shows it."""
        started = self._admitted.total() - len(self._waiters)
        return max(started, min(self._dispatched.total(), self._state.replicas * self._state.max_ongoing))

    @property
    def queued(self) -> int:
        return self._admitted.total() - self.running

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

    def update(self, state: ModelState, ingress_replicas: int = 1) -> None:
        """Apply a new state. The waiters' timeouts restart if the model has become ready, or ceased to be."""
        previous_timeout = self._timeout
        self._state, self._ingress_replicas = state, ingress_replicas
        if self._timeout != previous_timeout:
            for waiter in self._waiters:
                if not waiter.timeout.expired() and not waiter.rejection:
                    waiter.timeout.reschedule(self._deadline())
        self._dispatch_waiters()

    @asynccontextmanager
    async def admit(
        self, model: str | None = None, limit: int | None = None, priority: int = 0
    ) -> AsyncIterator[OnStart]:
        """Admit a request or raise. The block times out unless it calls the yielded function in time.

        `model` is None where the deployment serves only one, so that there is nothing to share fairly.
        """
        if self._state.phase in _UNAVAILABLE_PHASES:
            raise self._unavailable_error()
        limit = limit and math.ceil(limit / self._ingress_replicas)
        if not self._config.queue and self._admitted[model] >= (limit or math.inf):
            raise self._overloaded_error()
        if self._admitted.total() >= self._capacity and not self._evict_for(model):
            raise self._overloaded_error()
        waiter = _Waiter(model, limit, asyncio.timeout_at(self._deadline()), priority)
        if priority:
            self._prioritize_until = time.monotonic() + _PRIORITY_MEMORY_S

        def on_start() -> None:
            if waiter in self._waiters and not waiter.timeout.expired():
                del self._waiters[waiter]
                waiter.timeout.reschedule(None)

        self._admitted[model] += 1
        self._waiters[waiter] = None
        try:
            async with waiter.timeout:
                self._try_to_dispatch(waiter)
                await waiter.dispatched.wait()
                yield on_start
        except TimeoutError:
            raise waiter.rejection or self._unavailable_error() from None
        finally:
            self._waiters.pop(waiter, None)
            self._admitted -= {model: 1}
            self._dispatched -= {model: waiter.dispatched.is_set()}
            self._dispatch_waiters()

    def _dispatch_waiters(self) -> None:
        if self._dispatched.total() < self._admitted.total():
            for waiter in sorted(self._waiters, key=lambda waiter: waiter.priority):
                self._try_to_dispatch(waiter)

    def _try_to_dispatch(self, waiter: _Waiter) -> None:
        state = self._state
        slots = max(state.replicas, 1) * state.max_ongoing / self._ingress_replicas
        if self._dispatched.total() >= slots and time.monotonic() < self._prioritize_until:
            return
        share = math.ceil(FAIR_SHARE * slots)
        limit = math.inf if waiter.model is None else min(share, waiter.limit or share)
        if not waiter.dispatched.is_set() and self._dispatched[waiter.model] < limit:
            self._dispatched[waiter.model] += 1
            waiter.dispatched.set()

    def _evict_for(self, model: str | None) -> bool:
        """Make room in a full queue by rejecting the newest waiter of a model with more requests."""
        counts = self._admitted - Counter(waiter.model for waiter in self._waiters if waiter.rejection)
        newest_first = [w for w in reversed(self._waiters) if not w.rejection and not w.timeout.expired()]
        victim = max(newest_first, key=lambda waiter: counts[waiter.model], default=None)
        if victim is None or not self.queued or counts[victim.model] <= counts[model] + 1:
            return False
        victim.rejection = self._overloaded_error()
        victim.timeout.reschedule(0)
        return True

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

    def _deadline(self) -> float | None:
        _, seconds = self._timeout
        return None if seconds is None else asyncio.get_running_loop().time() + seconds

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
