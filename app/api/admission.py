"""Whether a request may wait for a model, and for how long."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from app.api.backends import ModelState, OnStart
from app.config import BackendConfig
from app.errors import ModelUnavailable, Overloaded, QueueTimeout, RoundhouseError


class Gate:
    """Counts the client requests that one ingress replica has open with one deployment.

    It holds none of them back. They wait in Ray's queue, where the autoscaler can see them.
    """

    def __init__(self, name: str, config: BackendConfig, state: ModelState) -> None:
        self.state = state
        self._name = name
        self._config = config
        self._admitted = 0
        self._deadlines: set[asyncio.Timeout] = set()  # of the requests that have not started

    @property
    def running(self) -> int:
        """The requests that have a slot. A replica may be at work a moment before the state shows it."""
        started = self._admitted - len(self._deadlines)
        return max(started, min(self._admitted, self.state.replicas * self.state.max_ongoing))

    @property
    def queued(self) -> int:
        return self._admitted - self.running

    def update(self, state: ModelState) -> None:
        """Take a new state. Waiting for a model to load and waiting for a slot each have their own clock."""
        before, self.state = self._patience, state
        if self._patience != before:
            for deadline in self._deadlines:
                if not deadline.expired():
                    deadline.reschedule(self._due())

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[OnStart]:
        """Hold a place. The block is cancelled unless it reports in time that its work has started."""
        if self.state.phase == "failed":
            raise self._failure()
        if self._admitted >= self._capacity:
            raise Overloaded(
                f"Model '{self._name}' is overloaded: {self.running} running, {self.queued} queued.",
                running=self.running,
                queued=self.queued,
            )
        deadline = asyncio.timeout_at(self._due())

        def on_start() -> None:
            if deadline in self._deadlines and not deadline.expired():
                self._deadlines.remove(deadline)
                deadline.reschedule(None)

        self._admitted += 1
        self._deadlines.add(deadline)
        try:
            async with deadline:
                yield on_start
        except TimeoutError:
            raise self._failure() from None
        finally:
            self._admitted -= 1
            self._deadlines.discard(deadline)

    @property
    def _capacity(self) -> float:
        state = self.state
        if self._config.queue:
            return state.replicas * state.max_ongoing + state.max_queued
        # Without a queue, requests may still wait for the first replica: nothing else would wake it.
        return state.replicas * state.max_ongoing or min(state.max_ongoing, state.max_queued)

    @property
    def _patience(self) -> tuple[str, float | None]:
        """The setting that limits a wait now, and its seconds. None is no limit."""
        if self.state.phase == "failed":
            return "failed", 0
        if self.state.phase == "ready":
            return "max_queue_wait_s", self._config.max_queue_wait_s or None
        return "cold_start_timeout_s", self._config.cold_start_timeout_s or None

    def _due(self) -> float | None:
        _, seconds = self._patience
        return None if seconds is None else asyncio.get_running_loop().time() + seconds

    def _failure(self) -> RoundhouseError:
        if self.state.phase == "failed":
            return ModelUnavailable(f"Model '{self._name}' failed to load: {self.state.error}")
        setting, seconds = self._patience
        return QueueTimeout(f"Model '{self._name}' did not start the request within {setting} ({seconds} s).")
