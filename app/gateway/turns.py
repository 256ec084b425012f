"""Shares work that takes no model's slot among callers, such as calls to the registry."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from app.errors import Overloaded

MAX_WAITING = 2048  # of one caller. The ingress takes 10,000 requests in all.
_BURST_S = 2.0  # of work, which a caller may have done before it is slowed down
_MAX_PAUSE_S = 5.0


class Turns:
    """Lets each caller have a few turns at once. Its other requests wait, and delay no other caller's.

    `total` limits all callers together. Each has only its few in that queue, so they are served in rotation.
    """

    def __init__(self, per_caller: int, total: int | None = None) -> None:
        self._per_caller = per_caller
        self._total: AbstractAsyncContextManager[None] = asyncio.Semaphore(total) if total else nullcontext()
        self._semaphores: dict[str, asyncio.Semaphore] = {}
        self._open = Counter[str]()  # waiting or in their turn
        self.waiting = 0

    @asynccontextmanager
    async def take(self, caller: str) -> AsyncIterator[None]:
        """Wait for a turn, which lasts for the block."""
        if self._open[caller] >= self._per_caller + MAX_WAITING:
            message = f"This key has {MAX_WAITING:,} requests waiting already."
            raise Overloaded(message, self._per_caller, MAX_WAITING)
        semaphore = self._semaphores.setdefault(caller, asyncio.Semaphore(self._per_caller))
        self._open[caller] += 1
        self.waiting += 1
        has_turn = False
        try:
            async with semaphore, self._total:
                self.waiting, has_turn = self.waiting - 1, True
                yield
        finally:
            self.waiting -= not has_turn
            self._open[caller] -= 1
            if not self._open[caller]:
                del self._open[caller], self._semaphores[caller]


class Pacer:
    """Slows down a caller whose work takes more than its share of the time. It is a leaky bucket."""

    def __init__(self) -> None:
        self._paid_at: dict[str, float] = {}  # when each caller's debt ends

    def charge(self, caller: str, seconds: float) -> None:
        now = time.monotonic()
        paid_at = max(now, self._paid_at.get(caller, 0)) + seconds
        self._paid_at[caller] = min(paid_at, now + _BURST_S + _MAX_PAUSE_S)

    async def wait(self, caller: str) -> None:
        if (pause := self._paid_at.get(caller, 0) - _BURST_S - time.monotonic()) > 0:
            await asyncio.sleep(pause)
