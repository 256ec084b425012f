"""A Ray of the command's own, and the two things that end it: a signal, and its own death."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import ray

from app.errors import RoundhouseError

_VITAL = ("gcs_server", "raylet")  # nothing restarts these


class LocalRay:
    """Poll it. A signal may go to any of Ray's threads, and then wakes no wait in the main one."""

    def __init__(self, logs: str) -> None:
        self.logs = logs
        self.signals = 0
        children = {child.name(): child for child in psutil.Process().children()}
        self._vital = {name: children[name] for name in _VITAL}
        for signum in (signal.SIGINT, signal.SIGTERM):  # Ray has just set its own
            signal.signal(signum, self._count)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under `nohup`
            signal.signal(signal.SIGHUP, self._count)

    @property
    def dead(self) -> list[str]:
        """The vital processes that have ended."""
        return [name for name, process in self._vital.items() if not _is_alive(process)]

    def is_wanted(self) -> bool:
        """Until the first signal. Raises if Ray has died without one, so that a supervisor starts another."""
        if (dead := self.dead) and not self.signals:
            raise RoundhouseError(
                f"Ray's {dead[0]} has died, so the server stops. See {self.logs}/{dead[0]}.out, and whether"
                " the machine ran out of memory."
            )
        return not self.signals

    def _count(self, *_: object) -> None:
        self.signals += 1


@contextmanager
def local_ray() -> Iterator[LocalRay]:
    """Whatever ends the block, no process of Ray outlives it."""
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        context: Any = ray.init(
            address="local", include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR
        )
        yield LocalRay(f"{context.address_info['session_dir']}/logs")
    finally:
        processes = psutil.Process().children(recursive=True)
        ray.shutdown()
        for process in processes:  # a worker that is busy loading would not notice for a while
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=5)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
