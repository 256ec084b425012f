"""Computes a result once: for all who ask at the same time, and for a while after."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


@dataclass
class _Flight(Generic[Result]):
    task: asyncio.Task[Result]
    callers: int = 0


class Memo(Generic[Result]):
    def __init__(self, size: int) -> None:
        self._size = size
        self._results: OrderedDict[Hashable, Result] = OrderedDict()  # least recently used first
        self._flights: dict[Hashable, _Flight[Result]] = {}

    async def get(
        self,
        key: Hashable,
        compute: Callable[[], Coroutine[Any, Any, Result]],
        keep: Callable[[Result], bool],
    ) -> Result:
        """The computation is dropped when its last caller leaves, and no sooner."""
        if key in self._results:
            self._results.move_to_end(key)
            return self._results[key]
        flight = self._flights.get(key) or self._flights.setdefault(
            key, _Flight(asyncio.create_task(compute()))
        )
        flight.callers += 1
        try:
            result = await asyncio.shield(flight.task)
        finally:
            flight.callers -= 1
            if not flight.callers:
                self._flights.pop(key).task.cancel()
        if keep(result):
            self._results[key] = result
            if len(self._results) > self._size:
                self._results.popitem(last=False)
        return result
