"""The LoRA adapters that a replica has in memory: loaded on first use, and evicted when room is needed."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from app.errors import LoadError, RoundhouseError
from app.messages import AdapterFiles, AdapterState

ModelT = TypeVar("ModelT")
_MAX_STORED_ERRORS = 1024


@dataclass(frozen=True)
class LoadResult(Generic[ModelT]):
    """The model that an adapter was loaded into, with the adapter's size in memory."""

    model: ModelT
    nbytes: int
    warning: str | None = None
    # Adapters with equal content share a load, but not their settings. This raises for one that is refused.
    check: Callable[[AdapterFiles], None] = lambda files: None


@dataclass(eq=False)
class _CachedAdapter(Generic[ModelT]):
    files: AdapterFiles  # that it is loaded from
    nbytes: int  # an estimate until it is loaded
    ref_count: int = 1  # one for each request, and one while it loads
    load_task: asyncio.Task[LoadResult[ModelT]] = field(init=False)


@dataclass(eq=False)
class _AdapterWaiter(Generic[ModelT]):
    files: AdapterFiles
    nbytes: int
    entry: asyncio.Future[_CachedAdapter[ModelT]] = field(default_factory=asyncio.Future)


class AdapterCache(Generic[ModelT]):
    """An LRU cache of loaded adapters with a limit in bytes. It never evicts one that a request is using.

    The key is the digest of an adapter's files, so a replaced adapter stays until its requests have ended.
    Requests are served in order. If later ones could pass one that waits for room, busy adapters might
    never become evictable.
    """

    def __init__(
        self,
        load: Callable[[AdapterFiles], LoadResult[ModelT]],
        estimate_bytes: Callable[[AdapterFiles], int],
        max_bytes: int,
    ) -> None:
        self._load, self._estimate_bytes, self._max_bytes = load, estimate_bytes, max_bytes
        self._num_loads = self._num_evictions = 0
        self._threads = ThreadPoolExecutor(2)
        # An estimate fetches the files, which must not hold up others.
        self._downloads = ThreadPoolExecutor(32)
        self._entries: OrderedDict[str, _CachedAdapter[ModelT]] = OrderedDict()  # least recently used first
        self._waiters: deque[_AdapterWaiter[ModelT]] = deque()
        self._loaded: dict[str, AdapterState] = {}
        self._failed: dict[str, AdapterState] = {}
        self._too_large_errors: dict[str, str] = {}

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries.values())

    def states(self) -> dict[str, AdapterState]:
        """Return the state of each adapter that is loading, loaded or failed, by its digest."""
        loading = AdapterState("loading")
        return self._failed | {digest: self._loaded.get(digest, loading) for digest in self._entries}

    def stats(self) -> dict[str, int]:
        return {
            "adapter_bytes": self.nbytes,
            "adapter_loads": self._num_loads,
            "adapter_evictions": self._num_evictions,
        }

    @asynccontextmanager
    async def use(self, files: AdapterFiles) -> AsyncIterator[ModelT]:
        """Wait until the adapter is loaded, and keep it in memory during the block.

        Adapters with equal content share one load. If that fails on another's files, ours are tried.
        """
        while True:
            async with self._hold_entry(files) as entry:
                try:
                    result = await asyncio.shield(entry.load_task)
                except RoundhouseError:
                    if entry.files == files:
                        raise
                else:
                    result.check(files)
                    yield result.model
                    return

    @asynccontextmanager
    async def _hold_entry(self, files: AdapterFiles) -> AsyncIterator[_CachedAdapter[ModelT]]:
        if files.digest in self._too_large_errors:  # another attempt would evict all the other adapters
            raise LoadError(self._too_large_errors[files.digest])
        if cached := self._entries.get(files.digest):
            nbytes = cached.nbytes
        else:
            loop = asyncio.get_running_loop()
            nbytes = await loop.run_in_executor(self._downloads, self._estimate_bytes, files)
        waiter = _AdapterWaiter[ModelT](files, min(nbytes, self._max_bytes))
        self._waiters.append(waiter)
        try:
            self._serve_waiters()
            yield await asyncio.shield(waiter.entry)
        finally:
            if waiter.entry.done():
                waiter.entry.result().ref_count -= 1
            else:
                self._waiters.remove(waiter)
            self._serve_waiters()

    def close(self) -> None:
        self._downloads.shutdown(wait=False, cancel_futures=True)
        self._threads.shutdown(cancel_futures=True)
        self._entries.clear()

    def _serve_waiters(self) -> None:
        """Give each waiter its entry, starting a load if necessary, until there is no room for the next."""
        while self._waiters:
            waiter = self._waiters[0]
            digest = waiter.files.digest
            if digest not in self._entries:
                if not self._make_room(waiter.nbytes):
                    return
                self._entries[digest] = entry = _CachedAdapter[ModelT](waiter.files, waiter.nbytes)
                entry.load_task = asyncio.create_task(self._load_entry(waiter.files, entry))
                # Retrieve any error, which asyncio would log if every request had been cancelled.
                entry.load_task.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._entries.move_to_end(digest)
            self._entries[digest].ref_count += 1
            self._waiters.popleft().entry.set_result(self._entries[digest])
        self._make_room(0)  # an adapter may have been larger than its estimate

    def _make_room(self, nbytes: int) -> bool:
        """Evict unused adapters until `nbytes` more fit, and return whether they do."""
        excess = self.nbytes + nbytes - self._max_bytes
        for digest, entry in list(self._entries.items()) if excess > 0 else ():
            if excess > 0 and not entry.ref_count:
                excess -= self._entries.pop(digest).nbytes
                del self._loaded[digest]
                self._num_evictions += 1
        return excess <= 0

    async def _load_entry(self, files: AdapterFiles, entry: _CachedAdapter[ModelT]) -> LoadResult[ModelT]:
        self._failed.pop(files.digest, None)
        try:
            result = await asyncio.get_running_loop().run_in_executor(self._threads, self._load, files)
            if result.nbytes > self._max_bytes:
                message = f"It takes {result.nbytes / 2**30:.3g} GB, more than all of `adapter_cache_gb`."
                raise LoadError(self._too_large_errors.setdefault(files.digest, message))
        except BaseException as error:
            self._entries.pop(files.digest, None)
            if isinstance(error, LoadError):
                self._failed[files.digest] = AdapterState("failed", error.message)
                self._failed = dict(list(self._failed.items())[-_MAX_STORED_ERRORS:])
            raise
        else:
            entry.nbytes, self._loaded[files.digest] = result.nbytes, AdapterState("loaded", result.warning)
            self._num_loads += 1
            return result
        finally:
            entry.ref_count -= 1
            self._serve_waiters()
