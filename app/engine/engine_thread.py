"""The thread that repeats the engine's step, and rests between steps to keep to `power_percent`."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from app.engine.core import EngineCore
from app.engine.request import EngineRequest
from app.errors import ReplicaLost

STEP_TIMEOUT_S = 120.0  # after so long on one batch, the engine is reported as unhealthy
# Shorter rests are added up and taken together. If the engine rested after every step, the ingress would send
# that step's tokens during the rest, and the two together would use more than their share of the machine.
MIN_REST_S = 0.2


class DutyCycle:
    """Works out how long the engine must rest to compute for only `percent` of the time."""

    def __init__(self, percent: int) -> None:
        self.percent = percent
        self._rest_until = 0.0

    def add_work(self, start: float, end: float) -> None:
        """Count a period of work. Idle time counts as rest for the work before it, but not for later work."""
        self._rest_until = max(self._rest_until, start) + (end - start) * 100 / self.percent

    def rest_seconds(self, now: float) -> float:
        return seconds if (seconds := self._rest_until - now) >= MIN_REST_S else 0.0


class EngineThread:
    """A thread that steps an `EngineCore`. Other threads queue commands for it, which run between steps."""

    def __init__(self, core: EngineCore, after_step: Callable[[], None], power_percent: int = 100) -> None:
        self._core, self._after_step = core, after_step
        self._duty_cycle = DutyCycle(power_percent)
        self._has_stopped = False
        self._stop_lock = threading.Lock()  # so that a request is either refused or seen by the last step
        self._commands: deque[Callable[[], None]] = deque()
        self._closing = False
        self._busy_since: float | None = None  # when it began to run, or to wait for, the oldest batch
        if core.image_encoder:
            core.image_encoder.after_work = self._pace_tower
        self._thread = threading.Thread(target=self._loop, name="engine", daemon=True)
        self._thread.start()

    def submit(self, request: EngineRequest) -> None:
        with self._stop_lock:
            self.check_health()
            self._commands.append(partial(self._core.add_request, request))
        self._core.wakeup.set()

    def cancel(self, request: EngineRequest) -> None:
        self._commands.append(partial(self._core.remove_request, request))
        self._core.wakeup.set()

    @property
    def power_percent(self) -> int:
        return self._duty_cycle.percent

    def set_power(self, percent: int) -> None:
        """Change the share of time that the engine may compute. A change ends any rest that is under way."""
        if percent != self.power_percent:
            self._duty_cycle = DutyCycle(percent)
            self._core.wakeup.set()

    def stats(self) -> dict[str, int]:
        return self._core.stats()

    def check_health(self) -> None:
        """Raise `ReplicaLost` if the thread has stopped or is stuck."""
        if self._has_stopped:
            raise ReplicaLost("The engine has stopped.")
        if (since := self._busy_since) is not None and time.monotonic() - since > STEP_TIMEOUT_S:
            raise ReplicaLost(f"The engine has been stuck in one step for {STEP_TIMEOUT_S:g} s.")

    def close(self) -> None:
        """Close the core, and wait for the thread to end."""
        self._closing = True
        self._core.wakeup.set()
        self._thread.join()

    def _loop(self) -> None:
        try:
            self._core.wakeup.wait()
            while not self._closing:
                self._run_commands()
                rest_seconds = self._duty_cycle.rest_seconds(time.monotonic())
                if rest_seconds and not self._core.is_busy:  # it first finishes the batches in flight
                    self._core.rest()
                    self._wait(rest_seconds)
                elif not self._step(start_batches=not rest_seconds):
                    self._wait()
        finally:
            with self._stop_lock:
                self._has_stopped = True
            self._run_commands()  # so that the requests still queued are failed too
            self._core.fail_requests()
            self._after_step()
            self._core.close()

    def _step(self, start_batches: bool) -> bool:
        self._busy_since = self._busy_since or time.monotonic()
        progressed = self._core.step(start_batches)
        self._after_step()
        if progressed or not self._core.batches:
            self._duty_cycle.add_work(self._busy_since, time.monotonic())
            self._busy_since = None
        return progressed

    def _pace_tower(self, start: float, end: float) -> None:
        """Count the vision tower's work as the engine's, and rest on the tower's thread."""
        if self.power_percent < 100:
            self._duty_cycle.add_work(start, end)
            time.sleep(self._duty_cycle.rest_seconds(end))

    def _wait(self, timeout: float | None = None) -> None:
        self._core.wakeup.wait(timeout)
        self._core.wakeup.clear()

    def _run_commands(self) -> None:
        while self._commands:
            self._commands.popleft()()
