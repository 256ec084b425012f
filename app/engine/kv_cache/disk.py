"""Saves the blocks that sequences fill, and restores those that memory lacks.

Its own threads handle files, and see only copies. The engine's thread alone touches the pool, so a sequence
may be cancelled or preempted at any moment: what was being read for it is just dropped.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from threading import Semaphore
from typing import Any, NamedTuple, Self, TypeVar

from app.config import DiskCacheConfig
from app.engine.kv_cache.block_bytes import BlockBytes
from app.engine.kv_cache.block_files import BlockFiles, DamagedFile, Payload
from app.engine.scheduler import Scheduler, Sequence
from app.models.interface import Decoder

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

WRITE_QUEUE_BYTES = 256 * 2**20
READ_AHEAD_BYTES = 32 * 2**20  # for one sequence, and so the most that is copied in for it between steps
READERS = 2


class Disk(NamedTuple):
    """The two ends of a copy."""

    files: BlockFiles
    memory: BlockBytes

    @classmethod
    def of(cls, config: DiskCacheConfig, decoder: Decoder) -> Self:
        folder, memory = Path(config.path).expanduser().absolute(), BlockBytes(decoder)
        return cls(BlockFiles(folder, int(config.max_gb * 2**30), memory.layout, memory.size), memory)


@dataclass
class _Progress:
    """What the disk has of one sequence."""

    arrived_ns: int = field(default_factory=time.time_ns)
    search: Future[int] | None = None  # for `stored`, which is unknown until this ends
    stored: int = 0  # how many of its first blocks have a file, or are queued for one
    reads: dict[int, Future[Payload]] = field(default_factory=dict)

    def rank(self, index: int) -> int:
        """A prefix's end is useless without its start, so each block seems a microsecond older."""
        return self.arrived_ns - 1000 * index


class DiskCache:
    """`wake` is called, on any thread, when `restore` has something new to work with."""

    def __init__(
        self, files: BlockFiles, memory: BlockBytes, scheduler: Scheduler, wake: Callable[[], None]
    ) -> None:
        self._files = files
        self._memory = memory
        self._scheduler = scheduler
        self._wake = wake
        self._progress: dict[Sequence, _Progress] = {}
        self._read_ahead = max(1, READ_AHEAD_BYTES // memory.size)
        self._queue_places = Semaphore(max(1, WRITE_QUEUE_BYTES // memory.size))
        self._restored = self._damaged = self._queued = self._dequeued = self._written = 0
        self._writable = True
        self._readers = ThreadPoolExecutor(READERS, "disk-cache-reader")
        self._writer = ThreadPoolExecutor(1, "disk-cache-writer")
        self._writer.submit(self._change_folder, files.tidy)

    def add(self, sequence: Sequence) -> None:
        self._progress[sequence] = progress = _Progress()
        if keys := self._scheduler.keys(sequence, len(sequence.tokens)):
            progress.search = self._in_background(self._search, keys, progress)
            self._expect(sequence, len(keys))

    def remove(self, sequence: Sequence) -> None:
        """Call it while the sequence still has its blocks."""
        self._save(sequence)
        del self._progress[sequence]

    def restore(self) -> bool:
        """Copy in what has been read and ask for more. True if a sequence need wait no longer."""
        restoring = [sequence for sequence in self._progress if sequence.restoring]
        for sequence, progress in self._progress.items():
            if progress.search and progress.search.done():
                progress.stored, progress.search = progress.search.result(), None
                self._expect(sequence, progress.stored)
            if sequence.restoring and sequence.blocks and not progress.search:
                self._copy_in(sequence, progress)
                self._read_on(sequence, progress)
        return not all(sequence.restoring for sequence in restoring)

    def save(self) -> None:
        for sequence in self._scheduler.running:
            self._save(sequence)

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._writer.shutdown()

    def stats(self) -> dict[str, int]:
        return {
            "disk_blocks_restored": self._restored,
            "disk_blocks_damaged": self._damaged,
            "disk_blocks_written": self._written,
            "disk_blocks_pending": self._queued - self._dequeued,
            "disk_writable": int(self._writable),
        }

    def _expect(self, sequence: Sequence, blocks: int) -> None:
        size = self._scheduler.block_size
        sequence.restorable = min(blocks, sequence.reusable // size) * size

    def _copy_in(self, sequence: Sequence, progress: _Progress) -> None:
        size = self._scheduler.block_size
        index = sequence.computed // size
        while index in progress.reads and progress.reads[index].done():
            read = progress.reads.pop(index)
            if error := read.exception():
                self._damaged += isinstance(error, DamagedFile)
                progress.stored = index  # the rest is computed, and then written anew
                self._expect(sequence, index)
                return
            self._memory.copy_in(sequence.blocks[index], read.result())
            index += 1
            self._scheduler.advance(sequence, index * size - sequence.computed)
            self._restored += 1

    def _read_on(self, sequence: Sequence, progress: _Progress) -> None:
        size = self._scheduler.block_size
        wanted = range(sequence.computed // size, sequence.restorable // size)[: self._read_ahead]
        progress.reads = {
            index: progress.reads.get(index) or self._in_background(self._files.read, sequence.keys[index])
            for index in wanted
        }

    def _save(self, sequence: Sequence) -> None:
        """Queue its new full blocks. When the queue is full the rest wait, in the pool, for a later step."""
        progress = self._progress[sequence]
        if progress.search or not self._writable:
            return
        for index in range(progress.stored, sequence.computed // self._scheduler.block_size):
            if not self._queue_places.acquire(blocking=False):
                return
            payload = self._memory.copy_out(sequence.blocks[index])
            self._queued += 1
            self._writer.submit(self._write, sequence.keys[index], payload, progress.rank(index))
            progress.stored += 1
            self._expect(sequence, progress.stored)  # in case it is preempted

    def _in_background(self, work: Callable[..., Result], *arguments: Any) -> Future[Result]:
        future, wake = self._readers.submit(work, *arguments), self._wake
        future.add_done_callback(lambda _: wake())
        return future

    # On the cache's own threads

    def _search(self, keys: list[bytes], progress: _Progress) -> int:
        """How many of the first `keys` have a file. This counts as a use of them."""
        for index, key in enumerate(keys):
            if not self._files.promote(key, progress.rank(index)):
                return index
        return len(keys)

    def _write(self, key: bytes, payload: Payload, rank: int) -> None:
        try:
            self._written += bool(self._change_folder(self._files.write, key, payload, rank))
        finally:
            self._dequeued += 1
            self._queue_places.release()

    def _change_folder(self, change: Callable[..., Result], *arguments: Any) -> Result | None:
        try:
            return change(*arguments) if self._writable else None
        except FileNotFoundError:  # the folder is being emptied by hand
            return None
        except OSError as error:
            self._writable = False
            logger.warning("The disk cache in %s is no longer written to: %s", self._files.folder, str(error))
            return None
