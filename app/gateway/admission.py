"""Whether a request may wait for a model, and for how long."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from app.config import GeneratorConfig, QueueConfig, name_layers
from app.errors import ModelUnavailable, Overloaded, QueueTimeout, RoundhouseError
from app.gateway.backend import ModelState, OnStart

# Of a deployment's slots, how many one adapter may hold or wait for in Ray's queue, which is first come,
# first served. The rest of a flood waits here, so another adapter's request is never far from the front.
FAIR_SHARE = 1.5
_CLOSED = ("failed", "unloading", "unloaded")


@dataclass(eq=False)
class _Place:
    lane: str | None
    cap: int | None
    deadline: asyncio.Timeout
    passed: asyncio.Event = field(default_factory=asyncio.Event)  # on to Ray
    refusal: RoundhouseError | None = None


class Gate:
    """Counts the client requests that one ingress replica has open with one deployment.

    A lane is one of the names that share the deployment. Unless its lane is full, a request waits in Ray's
    queue, where the autoscaler can see it.
    """

    def __init__(self, name: str, config: QueueConfig, state: ModelState) -> None:
        self.state = state
        self.peers = 1  # the ingress replicas among which the limits are divided
        self._name = name
        self._config = config
        self._admitted: Counter[str | None] = Counter()  # by lane
        self._passed: Counter[str | None] = Counter()
        self._waiting: dict[_Place, None] = {}  # the requests that have not started, oldest first

    @property
    def running(self) -> int:
        """The requests that have a slot. A replica may be at work a moment before the state shows it."""
        started = self._admitted.total() - len(self._waiting)
        return max(started, min(self._passed.total(), self.state.replicas * self.state.max_ongoing))

    @property
    def queued(self) -> int:
        return self._admitted.total() - self.running

    @property
    def missing_layers(self) -> tuple[str, ...]:
        """Those of a split model that have no stage: every one, until a replica says otherwise."""
        stages = self._config.pipeline_stages if isinstance(self._config, GeneratorConfig) else []
        if not stages or self.state.phase not in ("loading", "sleeping"):
            return ()
        every = tuple(name_layers(stage.span) for stage in stages if stage.span) or ("all",)
        return self.state.missing_layers or every

    def shortage(self) -> str:
        """A sentence for the end of an error, if any layers are missing."""
        return f" Missing layers: {', '.join(self.missing_layers)}." if self.missing_layers else ""

    def update(self, state: ModelState) -> None:
        """Take a new state. Waiting for a model to load and waiting for a slot each have their own clock."""
        before, self.state = self._patience, state
        if self._patience != before:
            for place in self._waiting:
                if not place.deadline.expired() and not place.refusal:
                    place.deadline.reschedule(self._due())
        self._pass_on()

    @asynccontextmanager
    async def admit(self, lane: str | None = None, cap: int | None = None) -> AsyncIterator[OnStart]:
        """Hold a place. The block is cancelled unless it reports in time that its work has started."""
        if self.state.phase in _CLOSED:
            raise self._failure()
        cap = cap and math.ceil(cap / self.peers)
        if not self._config.queue and self._admitted[lane] >= (cap or math.inf):
            raise self._overload()
        if self._admitted.total() >= self._capacity and not self._push_out_for(lane):
            raise self._overload()
        place = _Place(lane, cap, asyncio.timeout_at(self._due()))

        def on_start() -> None:
            if place in self._waiting and not place.deadline.expired():
                del self._waiting[place]
                place.deadline.reschedule(None)

        self._admitted[lane] += 1
        self._waiting[place] = None
        try:
            async with place.deadline:
                self._try_to_pass(place)
                await place.passed.wait()
                yield on_start
        except TimeoutError:
            raise place.refusal or self._failure() from None
        finally:
            self._waiting.pop(place, None)
            self._admitted -= {lane: 1}
            self._passed -= {lane: place.passed.is_set()}
            self._pass_on()

    def _pass_on(self) -> None:
        if self._passed.total() < self._admitted.total():
            for place in self._waiting:
                self._try_to_pass(place)

    def _try_to_pass(self, place: _Place) -> None:
        share = math.ceil(FAIR_SHARE * max(self.state.replicas, 1) * self.state.max_ongoing / self.peers)
        limit = math.inf if place.lane is None else min(share, place.cap or share)
        if not place.passed.is_set() and self._passed[place.lane] < limit:
            self._passed[place.lane] += 1
            place.passed.set()

    def _push_out_for(self, lane: str | None) -> bool:
        """In a full queue, the newest request of the fullest lane gives its place to an emptier lane's."""
        leaving = Counter(place.lane for place in self._waiting if place.refusal)
        places = [p for p in reversed(self._waiting) if not p.refusal and not p.deadline.expired()]
        sizes = self._admitted - leaving
        victim = max(places, key=lambda place: sizes[place.lane], default=None)
        if victim is None or not self.queued or sizes[victim.lane] <= sizes[lane] + 1:
            return False
        victim.refusal = self._overload()
        victim.deadline.reschedule(0)
        return True

    @property
    def _capacity(self) -> float:
        state = self.state
        if self._config.queue:
            return (state.replicas * state.max_ongoing + state.max_queued) / self.peers
        # Without a queue, requests may still wait for the first replica: nothing else would wake it.
        return state.replicas * state.max_ongoing or min(state.max_ongoing, state.max_queued)

    @property
    def _patience(self) -> tuple[str, float | None]:
        """The setting that limits a wait now, and its seconds. None is no limit."""
        if self.state.phase in _CLOSED:
            return "closed", 0
        if self.state.phase == "ready":
            return "max_queue_wait_s", self._config.max_queue_wait_s or None
        return "cold_start_timeout_s", self._config.cold_start_timeout_s or None

    def _due(self) -> float | None:
        _, seconds = self._patience
        return None if seconds is None else asyncio.get_running_loop().time() + seconds

    def _overload(self) -> Overloaded:
        message = f"Model '{self._name}' is overloaded: {self.running} running, {self.queued} queued."
        return Overloaded(message, running=self.running, queued=self.queued)

    def _failure(self) -> RoundhouseError:
        if self.state.phase == "failed":
            return ModelUnavailable(f"Model '{self._name}' failed to load: {self.state.error}")
        if self.state.phase in _CLOSED:
            return ModelUnavailable(f"Model '{self._name}' was unloaded. /v1/load_model brings it back.")
        setting, seconds = self._patience
        if shortage := self.shortage():
            return ModelUnavailable(
                f"Model '{self._name}' lacks stages, which did not come within {setting} ({seconds} s)."
                + shortage
            )
        return QueueTimeout(f"Model '{self._name}' did not start the request within {setting} ({seconds} s).")
