"""Runs the jobs of the Batch API. Each line of a job's input file is one offline request."""

import asyncio
import logging
import uuid
from abc import ABC, abstractmethod

from app.errors import RoundhouseError
from app.gateway.gateway import Gateway
from app.registry.batches.records import Line, LineId, LineResult
from app.registry.keys import RESERVED_NAMES, Caller

logger = logging.getLogger("ray.serve")
_PERIOD_S = 0.5
_MIN_EXCHANGE_PERIOD_S = 0.05  # so that one transaction saves several results


class BatchJobWorker(ABC):
    """Takes lines from storage, runs them in this ingress replica, and hands their results back."""

    def __init__(self, gateway: Gateway) -> None:
        self._view, self._store, self._records = gateway.view, gateway.storage.batches, gateway.records
        self._id = uuid.uuid4().hex
        self._running: dict[LineId, tuple[Line, asyncio.Task[LineResult]]] = {}  # until their result is saved
        self._advancing: asyncio.Task[None] | None = None

    @abstractmethod
    async def _run_line(self, line: Line, caller: Caller) -> LineResult:
        """Answer one line's request."""

    async def run(self) -> None:
        """Work whenever there are jobs, for ever."""
        while True:
            try:
                if self._view.draining:  # their lines stay pending, and run after the next start
                    self._stop({job for job, _ in self._running})
                elif self._view.has_batches or self._running:
                    self._start_advancing()
                    await self._cancel_revoked()  # before the exchange, which fails on a full disk
                    await self._exchange()
            except Exception as error:
                logger.warning("Batches wait for the registry: %r", error)
                await asyncio.sleep(2 * _PERIOD_S)
            await self._wait_for_result()

    def _start_advancing(self) -> None:
        async def advance() -> None:
            try:
                await self._store.advance()
            except RoundhouseError as error:
                logger.warning("A batch cannot go on yet: %s", error.message)
            await asyncio.sleep(_PERIOD_S)

        if self._advancing is None or self._advancing.done():
            self._advancing = asyncio.create_task(advance())

    async def _exchange(self) -> None:
        results = [task.result() for _, task in self._running.values() if task.done()]
        unfinished = {key: len(line.body) for key, (line, task) in self._running.items() if not task.done()}
        assignment = await self._store.exchange(self._id, results, unfinished, self._records.unsaved_usage)
        for result in results:
            del self._running[result.id]
        for line in assignment.lines:
            caller = Caller(line.caller, self._view.catalog.keys.get(line.owner))
            self._running[line.id] = line, asyncio.create_task(self._run_line(line, caller))
        self._stop(set(assignment.stopped))

    async def _cancel_revoked(self) -> None:
        revoked = {line.id[0]: line.owner for line, _ in self._running.values() if self._is_revoked(line)}
        self._stop(set(revoked))
        for job, owner in revoked.items():
            await self._store.cancel(owner, job)

    async def _wait_for_result(self) -> None:
        if tasks := [task for _, task in self._running.values()]:
            await asyncio.sleep(_MIN_EXCHANGE_PERIOD_S)
            await asyncio.wait(tasks, timeout=_PERIOD_S, return_when=asyncio.FIRST_COMPLETED)
        else:
            await asyncio.sleep(_PERIOD_S)

    def _stop(self, jobs: set[str]) -> None:
        for key in [key for key in self._running if key[0] in jobs]:
            self._running.pop(key)[1].cancel()

    def _is_revoked(self, line: Line) -> bool:
        key = self._view.catalog.keys.get(line.owner)
        return line.caller not in RESERVED_NAMES and (key is None or bool(key.revoked))
