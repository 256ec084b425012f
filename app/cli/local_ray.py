"""A Ray of the command's own, and the two things that end it: a signal, and its own death."""

import logging
import os
import select
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import ray

from app.errors import RoundhouseError

_VITAL = ("gcs_server", "raylet")  # nothing restarts these
_PATIENCE_S = 5.0  # for the main thread to notice that Ray has died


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
        if self.dead and not self.signals:
            raise RoundhouseError(self._cause())
        return not self.signals

    @contextmanager
    def exiting_if_stuck(self) -> Iterator[None]:
        """A call to a dead Ray blocks for a minute or for ever, and runs no signal handler meanwhile."""
        left = threading.Event()
        signalled, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)

        def watch() -> None:
            while not (self.dead or left.wait(1)):
                pass
            if not left.wait(_PATIENCE_S):
                asked = self.signals or select.select([signalled], [], [], 0)[0]
                if not asked:
                    with suppress(OSError):  # the terminal may have gone
                        print(self._cause(), file=sys.stderr)
                _kill(psutil.Process().children(recursive=True))
                os._exit(0 if asked else 1)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            left.set()

    def _cause(self) -> str:
        name = self.dead[0]
        return (
            f"Ray's {name} has died, so the server stops. See {self.logs}/{name}.out, and whether the machine"
            " ran out of memory."
        )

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
        started = LocalRay(f"{context.address_info['session_dir']}/logs")
        with started.exiting_if_stuck():
            yield started
    finally:
        processes = psutil.Process().children(recursive=True)
        ray.shutdown()
        _kill(processes)  # a worker that is busy loading would not notice for a while


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=5)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
