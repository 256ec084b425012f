"""Starts a Ray for `roundhouse serve`, and stops it when a signal arrives or a core process dies."""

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

from app.deployments.ray_patches import RayNeeds, patch_local_ray
from app.errors import RoundhouseError

_CORE_PROCESSES = ("gcs_server", "raylet")  # nothing restarts these
_EXIT_TIMEOUT_S = 5.0  # how long the main thread gets to notice that Ray has died


class LocalRay:
    """A running local Ray, with the stop signals received and the health of its core processes.

    Callers must poll it: a signal may be delivered to any of Ray's threads, and then does not interrupt a
    wait in the main thread.
    """

    def __init__(self, log_dir: str) -> None:
        self.log_dir = log_dir
        self.num_signals = 0
        children = {child.name(): child for child in psutil.Process().children()}
        self._core_processes = {name: children[name] for name in _CORE_PROCESSES}
        for signum in (signal.SIGINT, signal.SIGTERM):  # replace the handlers that Ray has just set
            signal.signal(signum, self._on_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` ignores it
            signal.signal(signal.SIGHUP, self._on_signal)

    @property
    def dead_processes(self) -> list[str]:
        """The names of the core processes that have exited."""
        return [name for name, process in self._core_processes.items() if not _is_alive(process)]

    def should_run(self) -> bool:
        """Return True until the first signal. Raise if Ray died first, so that a supervisor restarts us."""
        if self.dead_processes and not self.num_signals:
            raise RoundhouseError(self._death_message())
        return not self.num_signals

    @contextmanager
    def exit_if_stuck(self) -> Iterator[None]:
        """Exit from a watchdog thread if Ray dies and the main thread does not leave the block in time.

        A call to a dead Ray blocks for a minute or forever, and no signal handler runs meanwhile.
        """
        finished = threading.Event()
        wakeup_read, wakeup_write = os.pipe()
        os.set_blocking(wakeup_write, False)
        signal.set_wakeup_fd(wakeup_write)

        def watch() -> None:
            while not (self.dead_processes or finished.wait(1)):
                pass
            if not finished.wait(_EXIT_TIMEOUT_S):
                stop_requested = self.num_signals or select.select([wakeup_read], [], [], 0)[0]
                if not stop_requested:
                    with suppress(OSError):  # the terminal may have gone
                        print(self._death_message(), file=sys.stderr)
                _kill_descendants()
                os._exit(0 if stop_requested else 1)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            finished.set()

    def _death_message(self) -> str:
        name = self.dead_processes[0]
        return (
            f"Ray's {name} has died, so the server stops. See {self.log_dir}/{name}.out, and whether the"
            " machine ran out of memory."
        )

    def _on_signal(self, *_: object) -> None:
        self.num_signals += 1


@contextmanager
def local_ray(needs: RayNeeds) -> Iterator[LocalRay]:
    """Start Ray, and make sure that none of its processes outlives the block."""
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        started = LocalRay(_start(needs))
        with started.exit_if_stuck():
            yield started
    finally:
        try:
            ray.shutdown()
        finally:
            _kill_descendants()


def _start(needs: RayNeeds) -> str:
    """Start Ray, and return the folder of its logs."""
    patch_local_ray(needs)
    try:
        context: Any = ray.init(
            address="local", include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR
        )
    except Exception as error:  # its timeouts are plain Exceptions
        load = f"The machine's load is {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores"
        cause = str(error).partition(". ")[0].partition("\n")[0]
        raise RoundhouseError(f"Ray did not start: {cause}. {load}; if it is busy, try again.") from error
    return f"{context.address_info['session_dir']}/logs"


def _kill_descendants() -> None:
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            child.suspend()  # so that the raylet cannot start a worker after we have listed them
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=5)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
