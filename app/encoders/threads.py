"""An encoder's share of the machine."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from threadpoolctl import threadpool_limits

Result = TypeVar("Result")


def limit_threads(threads: int) -> None:
    """Hold this process to its budget. Libraries otherwise size their pools by the whole machine."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(threads)
    threadpool_limits(1, user_api="blas")  # NumPy's matrices here are tiny


class Lanes:
    """Runs a model's passes, first come first served, within one thread budget.

    A caller submits a pass only when its last has finished, so concurrent callers take turns. A pass is
    split over all the threads, which leaves them waiting for each other for much of the time. So when there
    are enough callers inside `caller` for every thread, each pass gets one to itself.
    """

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._callers: set[int] = set()
        self._wide = ThreadPoolExecutor(1, initializer=_use_threads, initargs=(threads,))
        self._narrow = ThreadPoolExecutor(threads, initializer=_use_threads, initargs=(1,))

    @contextmanager
    def caller(self) -> Iterator[None]:
        self._callers.add(threading.get_ident())
        try:
            yield
        finally:
            self._callers.remove(threading.get_ident())

    def submit(self, work: Callable[..., Result], *arguments: Any) -> Future[Result]:
        crowded = len(self._callers) >= self._threads > 1
        return (self._narrow if crowded else self._wide).submit(work, *arguments)


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # a thread's first call resets its count to the process's
    torch.set_num_threads(count)
