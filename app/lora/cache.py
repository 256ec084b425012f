"""The adapters that a replica has in memory: loaded on first use, and evicted when room is needed."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Protocol

from app.engine.input_processor import Model
from app.errors import LoadError
from app.messages import AdapterFiles, AdapterState

_REMEMBERED = 1024  # states of adapters that are not in memory


@dataclass(frozen=True)
class Loaded:
    model: Model
    nbytes: int
    warning: str | None = None


class Loader(Protocol):
    def estimate(self, files: AdapterFiles) -> int: ...

    def load(self, files: AdapterFiles) -> Loaded: ...


@dataclass(eq=False)
class _Slot:
    nbytes: int
    users: int = 0
    loading: asyncio.Task[Loaded] = field(init=False)


@dataclass(eq=False)
class _Ticket:
    files: AdapterFiles
    nbytes: int
    granted: asyncio.Future[_Slot] = field(default_factory=asyncio.Future)


class AdapterCache:
    """Adapters are known by content, so a replaced one lives on for as long as requests use it.

    Requests take turns. If one waits for room, later ones wait too, or busy adapters would never fall idle.
    """

    def __init__(self, loader: Loader, budget: int) -> None:
        self.loads = self.evictions = 0
        self._loader, self._budget = loader, budget
        self._threads = ThreadPoolExecutor(2)
        self._slots: OrderedDict[str, _Slot] = OrderedDict()  # by digest, least recently used first
        self._line: deque[_Ticket] = deque()
        self._errors: dict[str, str] = {}
        self._too_large: dict[str, str] = {}
        self._warnings: dict[str, str | None] = {}

    @property
    def nbytes(self) -> int:
        return sum(slot.nbytes for slot in self._slots.values())

    def states(self) -> dict[str, AdapterState]:
        """By digest."""
        failed = {digest: AdapterState("failed", error) for digest, error in self._errors.items()}
        return failed | {
            digest: AdapterState("loaded", self._warnings[digest])
            if digest in self._warnings
            else AdapterState("loading")
            for digest in self._slots
        }

    @asynccontextmanager
    async def use(self, files: AdapterFiles) -> AsyncIterator[Model]:
        if files.digest in self._too_large:  # finding that out again would evict all the others
            raise LoadError(self._too_large[files.digest])
        resident = self._slots.get(files.digest)
        ticket = _Ticket(files, resident.nbytes if resident else await self._estimate(files))
        self._line.append(ticket)
        try:
            self._serve_line()
            slot = await asyncio.shield(ticket.granted)
            yield (await asyncio.shield(slot.loading)).model
        finally:
            if ticket.granted.done():
                ticket.granted.result().users -= 1
            else:
                self._line.remove(ticket)
            self._serve_line()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._slots.clear()

    async def _estimate(self, files: AdapterFiles) -> int:
        return min(await asyncio.to_thread(self._loader.estimate, files), self._budget)

    def _serve_line(self) -> None:
        while self._line:
            ticket = self._line[0]
            digest = ticket.files.digest
            if digest not in self._slots:
                if not self._make_room(ticket.nbytes):
                    return
                self._slots[digest] = slot = _Slot(ticket.nbytes, users=1)  # the one user is its load
                slot.loading = asyncio.create_task(self._load(ticket.files, slot))
                slot.loading.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._slots.move_to_end(digest)
            self._slots[digest].users += 1
            self._line.popleft().granted.set_result(self._slots[digest])
        self._make_room(0)  # one may have been larger than its estimate

    def _make_room(self, nbytes: int) -> bool:
        excess = self.nbytes + nbytes - self._budget
        for digest, slot in list(self._slots.items()) if excess > 0 else ():
            if excess > 0 and not slot.users:
                excess -= self._slots.pop(digest).nbytes
                del self._warnings[digest]
                self.evictions += 1
        return excess <= 0

    async def _load(self, files: AdapterFiles, slot: _Slot) -> Loaded:
        self._errors.pop(files.digest, None)
        try:
            loaded = await asyncio.get_running_loop().run_in_executor(self._threads, self._loader.load, files)
            if loaded.nbytes > self._budget:
                message = f"It takes {loaded.nbytes / 2**30:.3g} GB, more than all of `adapter_cache_gb`."
                raise LoadError(self._too_large.setdefault(files.digest, message))
        except BaseException as error:
            self._slots.pop(files.digest, None)
            if isinstance(error, LoadError):
                self._errors = dict([*self._errors.items(), (files.digest, error.message)][-_REMEMBERED:])
            raise
        else:
            slot.nbytes, self._warnings[files.digest] = loaded.nbytes, loaded.warning
            self.loads += 1
            return loaded
        finally:
            slot.users -= 1
            self._serve_line()
