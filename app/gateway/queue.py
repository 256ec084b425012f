"""The queue in which requests wait for a model's slots, and the rule by which they share them.

A free slot goes to the key that holds the fewest. Among that key's requests, it goes to the lowest
`priority`, then to the adapter that holds the fewest, and then to the oldest. Whoever has at least two more
than another gives way: in a full queue, the newest request of such a key or adapter is refused, and such a
key's generation pauses once the other has waited a second. Offline requests get only slots that no live
request wants. While the model is paused, no generation gets a slot and no request times out.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from app.config import GeneratorConfig, QueueConfig, name_layers
from app.errors import ModelNotFound, ModelUnavailable, Overloaded, QueueTimeout, RoundhouseError
from app.registry.catalog import PauseMode
from app.registry.state import UNAVAILABLE_PHASES, ModelState

PAUSE_AFTER_S = 1.0  # a slot often comes free by itself, and a paused generation must be prefilled again
OFFLINE_SHARE = 0.25  # of the free slots while there are live requests, because larger steps are slower
LIVE_MEMORY_S = 2.0  # so that offline requests do not fill the gap between one client's requests


@dataclass(eq=False)
class Ticket:
    """One request's place in a `RequestQueue`."""

    model: str = ""  # the base model or adapter, without a version
    limit: float = math.inf  # that model's `max_concurrent_requests` on this ingress replica
    priority: int = 0
    key: str | None = None  # None if the server has no team keys
    is_offline: bool = False  # it belongs to a batch job
    arrival: float = field(default_factory=time.monotonic)
    has_slot: asyncio.Event = field(default_factory=asyncio.Event)
    is_generation: bool = False  # other requests, such as an adapter's trial load, pass a pause
    is_started: bool = False  # a replica has begun it since it got its slot
    timeout: asyncio.Timeout | None = None  # until it first starts
    rejection: RoundhouseError | None = None  # set if it lost its place


class _Tickets:
    """A set of tickets that keeps count of each key's and each model's."""

    def __init__(self) -> None:
        self.all: set[Ticket] = set()
        self.by_key, self.by_model = Counter[str | None](), Counter[str]()

    def add(self, ticket: Ticket) -> None:
        self.all.add(ticket)
        self.by_key[ticket.key] += 1
        self.by_model[ticket.model] += 1

    def discard(self, ticket: Ticket) -> None:
        if ticket in self.all:
            self.all.remove(ticket)
            self.by_key -= {ticket.key: 1}
            self.by_model -= {ticket.model: 1}


class RequestQueue:
    """One ingress replica's requests for one model. Only those that hold a slot are sent to a replica."""

    def __init__(self, name: str, config: QueueConfig, state: ModelState) -> None:
        self._name, self.config, self._state = name, config, state
        self._ingress_replicas, self._live_elsewhere, self._live_until = 1, 0, 0.0
        self._admitted = _Tickets()  # the live requests; offline ones take no place in the queue
        self._live, self._offline = _Tickets(), _Tickets()  # those that hold a slot
        self._waiting: set[Ticket] = set()

    def update(
        self, config: QueueConfig, state: ModelState, ingress_replicas: int = 1, live_elsewhere: int = 0
    ) -> None:
        """Apply a new config and state. The requests' timeouts restart if another one now applies."""
        previous_timeout = self._timeout
        self.config, self._state = config, state
        self._ingress_replicas, self._live_elsewhere = ingress_replicas, live_elsewhere
        if self._timeout != previous_timeout:
            for ticket, timeout in self._timeouts().items():
                timeout.reschedule(self._deadline(ticket))
        self._dispatch()

    def close(self) -> None:
        """Refuse the requests that have not started, because the model was removed."""
        for ticket, timeout in self._timeouts().items():
            ticket.rejection = ModelNotFound(f"The model '{self._name}' was removed.", "model")
            timeout.reschedule(0)

    @property
    def queued(self) -> int:
        """How many live requests wait, either for a slot or for the model's first replica."""
        holders = () if self._state.replicas else self._live.all
        return sum(not (each.is_offline or each.is_started) for each in (*self._waiting, *holders))

    @property
    def running(self) -> int:
        return len(self._admitted.all) - self.queued

    @property
    def pause(self) -> PauseMode | None:
        return self._state.pause

    @property
    def missing_layers(self) -> tuple[str, ...]:
        """The layers of a pipeline that no stage has loaded: all of them, until a replica reports."""
        stages = self.config.pipeline_stages if isinstance(self.config, GeneratorConfig) else []
        if not stages or self._state.phase not in ("loading", "sleeping"):
            return ()
        every = tuple(name_layers(stage.span) for stage in stages if stage.span) or ("all",)
        return self._state.missing_layers or every

    def missing_layers_note(self) -> str:
        """Return a sentence for the end of an error message, if any layers are missing."""
        return f" Missing layers: {', '.join(self.missing_layers)}." if self.missing_layers else ""

    def demand(self) -> int:
        """Return how many requests could run if there were enough replicas. Any thread may call this."""
        counts = Counter((each.model, each.limit) for each in (*self._admitted.all, *self._offline.all))
        return int(sum(min(count, limit) for (_, limit), count in counts.items()))

    @asynccontextmanager
    async def admit(self, ticket: Ticket) -> AsyncIterator[None]:
        """Admit a request or raise, and wait for a slot. The block times out unless it calls `start`."""
        if self._state.phase in UNAVAILABLE_PHASES:
            raise self._timeout_error()
        if not ticket.is_offline:
            self._make_room(ticket)
            self._admitted.add(ticket)
        try:
            async with asyncio.timeout_at(self._deadline(ticket)) as ticket.timeout:
                await self._acquire(ticket)
                yield
        except TimeoutError:
            raise ticket.rejection or self._timeout_error() from None
        finally:
            self._remove(ticket)

    async def acquire(self, ticket: Ticket) -> None:
        """Wait until an admitted request holds a slot in which it may generate."""
        ticket.is_generation = True
        if self.pause:
            self.release(ticket)
        await self._acquire(ticket)

    async def _acquire(self, ticket: Ticket) -> None:
        if not ticket.has_slot.is_set():
            self._waiting.add(ticket)
            self._dispatch()
            await ticket.has_slot.wait()

    def start(self, ticket: Ticket) -> None:
        """Record that a replica has begun a request, which ends its timeout."""
        ticket.is_started = True
        if ticket.timeout and not ticket.timeout.expired():
            ticket.timeout.reschedule(None)
            ticket.timeout = None

    def release(self, ticket: Ticket) -> None:
        """Give a request's slot to the next. It stays admitted, and may acquire another."""
        ticket.has_slot.clear()
        ticket.is_started = False
        self._holders(ticket).discard(ticket)
        self._dispatch()

    def should_pause(self, ticket: Ticket) -> bool:
        """Return whether a generation should give up its slot to a request that has a better claim."""
        if not ticket.has_slot.is_set() or self._state.phase != "ready":  # it might be unable to resume
            return False
        if ticket.is_offline:
            return self._offline_room(ticket) < 0
        if self._live_elsewhere and sum(each.is_started for each in self._live.all) > math.ceil(self._slots):
            return True  # another ingress replica needs its share back
        held, long_ago = self._live.by_key, time.monotonic() - PAUSE_AFTER_S
        owed = {key for key, wanted in self._admitted.by_key.items() if held[key] < wanted}
        owed = {key for key in owed if held[key] + 2 <= held[ticket.key]}
        return bool(owed) and any(
            each.key in owed and each.arrival <= long_ago and not each.is_offline and self._may_run(each)
            for each in self._waiting
        )

    def _remove(self, ticket: Ticket) -> None:
        if not ticket.is_offline:
            self._live_until = time.monotonic() + LIVE_MEMORY_S
        ticket.timeout = None
        self._admitted.discard(ticket)
        self._waiting.discard(ticket)
        self.release(ticket)

    def _dispatch(self) -> None:
        while len(self._live.all) + len(self._offline.all) < self._slots and (
            ticket := min(filter(self._may_run, self._waiting), key=self._rank, default=None)
        ):
            self._waiting.remove(ticket)
            self._holders(ticket).add(ticket)
            ticket.has_slot.set()

    def _rank(self, ticket: Ticket) -> tuple[float, ...]:
        held = self._holders(ticket)
        of_key, of_model = held.by_key[ticket.key], held.by_model[ticket.model]
        return ticket.is_offline, of_key, ticket.priority, of_model, ticket.arrival

    def _holders(self, ticket: Ticket) -> _Tickets:
        return self._offline if ticket.is_offline else self._live

    def _may_run(self, ticket: Ticket) -> bool:
        if self.pause and ticket.is_generation:
            return False
        if ticket.is_offline:
            return self._offline_room(ticket) > 0
        return self._live.by_model[ticket.model] < ticket.limit

    @property
    def _total_slots(self) -> int:
        """The model's slots. With no replica it has those of one, since a request must be sent to wake it."""
        return max(self._state.replicas, 1) * self._state.max_ongoing

    @property
    def _slots(self) -> float:
        """This ingress replica's slots: an equal share, or all that the others do not want."""
        return max(self._total_slots / self._ingress_replicas, self._total_slots - self._live_elsewhere)

    def _offline_room(self, ticket: Ticket) -> float:
        """Return how many more offline requests like this one may run. If it is negative, some must pause."""
        live = len(self._admitted.all) + self._live_elsewhere
        if live or time.monotonic() < self._live_until:
            allowed = math.ceil(OFFLINE_SHARE * max(0, self._total_slots - live) / self._ingress_replicas)
        else:  # one slot stays free for the next live request
            allowed = max(1, math.ceil(self._total_slots / self._ingress_replicas) - 1)
        of_model = self._live.by_model[ticket.model] + self._offline.by_model[ticket.model]
        return min(allowed - len(self._offline.all), ticket.limit - of_model)

    def _make_room(self, ticket: Ticket) -> None:
        """Raise if there is no place for a live request, and none can be taken from another."""
        by_key, by_model = self._admitted.by_key, self._admitted.by_model
        if not self.config.queue and by_model[ticket.model] >= ticket.limit:
            raise self._overloaded_error()
        if len(self._admitted.all) < self._capacity:
            return

        def has_two_more(other: Ticket) -> bool:
            if other.key != ticket.key:
                return by_key[other.key] >= by_key[ticket.key] + 2
            return by_model[other.model] >= by_model[ticket.model] + 2

        timeouts = self._timeouts()
        victims = [each for each in timeouts if not each.is_offline and has_two_more(each)]
        if victims and self.queued:
            victim = max(victims, key=lambda each: (by_key[each.key], by_model[each.model], each.arrival))
            victim.rejection = self._overloaded_error()
            timeouts[victim].reschedule(0)
            self._remove(victim)
        elif by_key[ticket.key] or max(by_key.values(), default=0) < 2:  # otherwise it is owed a slot
            raise self._overloaded_error()

    def _timeouts(self) -> dict[Ticket, asyncio.Timeout]:
        """Return the running timeouts, which are those of the requests that have never started."""
        tickets = self._waiting | self._live.all | self._offline.all
        return {each: each.timeout for each in tickets if each.timeout and not each.timeout.expired()}

    @property
    def _capacity(self) -> float:
        """How many live requests this ingress replica admits."""
        slots, places = self._state.replicas * self._state.max_ongoing, self._state.max_queued
        if not self.config.queue:  # requests may still wait for the first replica, or nothing would wake it
            places = 0 if slots else min(self._state.max_ongoing, places)
        return (slots + places) / self._ingress_replicas

    @property
    def _timeout(self) -> tuple[str, float | None]:
        """The name and the seconds of the timeout that applies now. None is no limit."""
        if self._state.phase in UNAVAILABLE_PHASES:
            return "unavailable", 0
        if self.pause:  # which has a time limit of its own
            return "paused", None
        if self._state.phase == "ready":
            return "max_queue_wait_s", self.config.max_queue_wait_s or None
        return "cold_start_timeout_s", self.config.cold_start_timeout_s or None

    def _deadline(self, ticket: Ticket) -> float | None:
        _, seconds = self._timeout
        if seconds is None or (ticket.is_offline and seconds):  # it waits as long as the model can answer
            return None
        return asyncio.get_running_loop().time() + seconds

    def _overloaded_error(self) -> Overloaded:
        running, queued = self.running, self.queued
        message = f"Model '{self._name}' is overloaded: {running} running, {queued} queued."
        return Overloaded(message, running, queued)

    def _timeout_error(self) -> RoundhouseError:
        if self._state.phase == "failed":
            return ModelUnavailable(f"Model '{self._name}' failed to load: {self._state.error}")
        if self._state.phase in UNAVAILABLE_PHASES:
            return ModelUnavailable(f"Model '{self._name}' was unloaded. /v1/load_model brings it back.")
        setting, seconds = self._timeout
        if note := self.missing_layers_note():
            return ModelUnavailable(
                f"Model '{self._name}' lacks stages, which did not come within {setting} ({seconds} s).{note}"
            )
        return QueueTimeout(f"Model '{self._name}' did not start the request within {setting} ({seconds} s).")
