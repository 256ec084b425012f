"""The cache of routers' classifications."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any, Generic

from app.messages import Result


@dataclass
class _InFlight(Generic[Result]):
    task: asyncio.Task[Result]
    callers: int = 0


class SingleFlightCache(Generic[Result]):
    """An LRU cache in which concurrent callers with the same key share one computation."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._results: OrderedDict[Hashable, Result] = OrderedDict()  # least recently used first
        self._in_flight: dict[Hashable, _InFlight[Result]] = {}

    async def get(
        self,
        key: Hashable,
        compute: Callable[[], Coroutine[Any, Any, Result]],
        should_cache: Callable[[Result], bool],
    ) -> Result:
        """Return the cached result, or compute it. That is cancelled only when its last caller leaves."""
        if key in self._results:
            self._results.move_to_end(key)
            return self._results[key]
        if key not in self._in_flight:
            self._in_flight[key] = _InFlight(asyncio.create_task(compute()))
        shared = self._in_flight[key]
        shared.callers += 1
        try:
            result = await asyncio.shield(shared.task)
        finally:
            shared.callers -= 1
            if not shared.callers:
                self._in_flight.pop(key).task.cancel()
        if should_cache(result):
            self._results[key] = result
            if len(self._results) > self._size:
                self._results.popitem(last=False)
        return result
