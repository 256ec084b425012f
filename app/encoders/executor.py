"""The threads that run an encoder's forward passes."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

T = TypeVar("T")
_thread = threading.local()


def limit_threads(threads: int) -> None:
    """Limit this process to `threads` threads. Libraries otherwise size their pools by the whole machine."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _set_intra_op_threads(threads)
    threadpool_limits(1, user_api="blas")  # NumPy's matrices here are tiny


class ForwardExecutor:
    """A first-in, first-out executor for a model's forward passes, on a fixed number of threads.

    A caller submits a pass only when its last has finished, so concurrent callers alternate. By default one
    pass runs at a time on all the threads (intra-op parallelism), which then spend much of their time waiting
    for each other. So when there are as many active callers as threads, the passes run side by side on one
    thread each (inter-op parallelism). `serial` rules that out, and keeps every call on the same thread.
    """

    def __init__(self, threads: int, serial: bool = False, torch_threads: int | None = None) -> None:
        self._threads = threads
        self._serial = serial
        self._callers: set[int] = set()
        self._intra_op = ThreadPoolExecutor(
            1, initializer=_set_intra_op_threads, initargs=(torch_threads or threads,)
        )
        self._inter_op = ThreadPoolExecutor(threads, initializer=_start_side_by_side)

    @contextmanager
    def active_caller(self) -> Iterator[None]:
        """Count the current thread as a caller that has passes to submit."""
        self._callers.add(threading.get_ident())
        try:
            yield
        finally:
            self._callers.remove(threading.get_ident())

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        side_by_side = not self._serial and len(self._callers) >= self._threads > 1
        return (self._inter_op if side_by_side else self._intra_op).submit(function, *arguments)


def is_side_by_side() -> bool:
    """Return whether this is one of the threads that each run a whole pass alone."""
    return hasattr(_thread, "is_side_by_side")


def _start_side_by_side() -> None:
    _thread.is_side_by_side = True
    _set_intra_op_threads(1)


def _set_intra_op_threads(count: int) -> None:
    if torch := sys.modules.get("torch"):  # ONNX Runtime has a pool for each session
        torch.get_num_threads()  # a thread's first call resets its count to the process's
        torch.set_num_threads(count)
