"""The disk cache: a second tier of the prefix cache, which outlives eviction and restarts.

Background threads read and write the files, and see only copies of blocks. Only the engine's thread touches
the KV cache, so a sequence may be cancelled or preempted at any time: its pending reads are simply dropped.

A model with recurrent layers can only go on from a snapshot of their state. Its blocks count as computed
once all up to a snapshot, and that too, have been copied in.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple, Self, TypeVar

from app.config import DiskCacheConfig
from app.engine.kv_cache.block_files import BlockFiles, CorruptBlockFile, Payload
from app.engine.kv_cache.copiers import BlockCopier, StateCopier
from app.engine.kv_cache.manager import KVCacheManager
from app.engine.kv_cache.recurrent import RecurrentStates
from app.engine.sequence import Sequence
from app.kernels.interface import NO_BLOCK
from app.models.interface import Decoder

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

WRITE_QUEUE_BYTES = 256 * 2**20
READ_AHEAD_BYTES = 32 * 2**20  # for one sequence, and so the most that is copied in for it between steps
READER_THREADS = 2


class DiskStorage(NamedTuple):
    """What a disk cache moves blocks between: its files, and the model's KV tensors.

    For a model with recurrent layers, `snapshots` is the same for their states.
    """

    files: BlockFiles
    copier: BlockCopier
    snapshots: tuple[BlockFiles, StateCopier] | None = None

    @classmethod
    def from_config(cls, config: DiskCacheConfig, decoder: Decoder) -> Self:
        def files(copier: BlockCopier | StateCopier) -> BlockFiles:
            return BlockFiles(
                Path(config.path).expanduser().absolute(),
                int(config.max_gb * 2**30),
                copier.layout,
                copier.nbytes,
            )

        blocks, states = BlockCopier(decoder), StateCopier(decoder) if decoder.states else None
        return cls(files(blocks), blocks, (files(states), states) if states else None)


@dataclass
class _DiskState:
    """What the disk cache knows about one sequence."""

    arrived_ns: int = field(default_factory=time.time_ns)
    lookup: Future[int] | None = None  # gives `num_stored`, which is unknown until then
    num_stored: int = 0  # how many of its leading blocks have a file, or are queued for one
    snapshots: set[int] = field(default_factory=set)  # the numbers of blocks after which a state has a file
    reads: dict[int, Future[Payload]] = field(default_factory=dict)  # by block index, and `-n` for a snapshot
    copied: tuple[int, int] = (-1, 0)  # the epoch in which blocks were last copied in, and the next index

    def priority(self, index: int) -> int:
        """Make each block seem a microsecond older than the last, so that a prefix's end is evicted first."""
        return self.arrived_ns - 1000 * index


class DiskCache:
    """A cache that saves the blocks that sequences fill, and restores those that are missing from memory.

    `wakeup` is set when `restore` has something new to work with.
    """

    def __init__(self, storage: DiskStorage, kv_cache: KVCacheManager, wakeup: Event) -> None:
        self._files, self._copier, self._snapshots = storage
        self._kv_cache = kv_cache
        self._block_size = kv_cache.block_size
        self._wakeup = wakeup
        self._states: dict[Sequence, _DiskState] = {}
        self._read_ahead_blocks = max(1, READ_AHEAD_BYTES // self._copier.nbytes)
        self._queued_bytes = self._dequeued_bytes = 0
        self._restored = self._corrupt = self._queued = self._dequeued = self._written = 0  # in blocks
        self._writable = True
        self._readers = ThreadPoolExecutor(READER_THREADS, "disk-cache-reader")
        self._writer = ThreadPoolExecutor(1, "disk-cache-writer")
        self._writer.submit(self._if_writable, self._files.clean_up)

    def add(self, sequence: Sequence) -> None:
        """Start to look up a new sequence's blocks. Its prefill waits until they are restored or missed."""
        self._states[sequence] = state = _DiskState()
        if num_blocks := len(sequence.tokens) // self._block_size:
            hashes = [self._kv_cache.block_hash(sequence, index) for index in range(num_blocks)]
            state.lookup = self._in_background(self._count_stored, hashes, state)
            self._set_restorable(sequence, num_blocks)

    def remove(self, sequence: Sequence) -> None:
        """Save a sequence's last blocks and forget it. Call this before its blocks are freed."""
        self.save(sequence)
        self._save_snapshots(sequence, self._states[sequence])
        del self._states[sequence]

    def restore(self) -> bool:
        """Copy in the blocks that have been read, and start more reads. True if a sequence is unblocked."""
        restoring = [sequence for sequence in self._states if sequence.is_restoring]
        for sequence, state in self._states.items():
            if state.lookup and state.lookup.done():
                state.num_stored, state.lookup = state.lookup.result(), None
                self._set_restorable(sequence, state.num_stored)
            if sequence.is_restoring and sequence.is_running and not state.lookup:
                self._finish_reads(sequence, state)
                self._start_reads(sequence, state)
        return not all(sequence.is_restoring for sequence in restoring)

    def save(self, sequence: Sequence) -> None:
        """Queue a sequence's new full blocks for writing."""
        state = self._states[sequence]
        if state.lookup or not self._writable:
            return
        for index in range(state.num_stored, sequence.num_computed_tokens // self._block_size):
            if self._is_queue_full:
                return  # the queue is full, so the rest wait in the KV cache for a later step
            if NO_BLOCK in (blocks := _blocks(sequence, index)):
                return  # it fell behind the sliding window before it could be saved
            self._queue(
                self._files,
                sequence.block_hashes[index],
                self._copier.copy_out(*blocks),
                state.priority(index),
            )
            state.num_stored += 1
            self._set_restorable(sequence, state.num_stored)  # in case it is preempted

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._writer.shutdown()

    def stats(self) -> dict[str, int]:
        return {
            "disk_blocks_restored": self._restored,
            "disk_blocks_damaged": self._corrupt,
            "disk_blocks_written": self._written,
            "disk_blocks_pending": self._queued - self._dequeued,
            "disk_writable": int(self._writable),
        }

    @property
    def _is_queue_full(self) -> bool:
        return self._queued_bytes - self._dequeued_bytes >= WRITE_QUEUE_BYTES

    @property
    def _recurrent(self) -> RecurrentStates:
        assert isinstance(self._kv_cache.group, RecurrentStates)
        return self._kv_cache.group

    def _save_snapshots(self, sequence: Sequence, state: _DiskState) -> None:
        if not self._snapshots or state.lookup or not self._writable:
            return
        files, copier = self._snapshots
        for index, slot in self._recurrent.snapshots(sequence).items():
            if index < state.num_stored and index + 1 not in state.snapshots and not self._is_queue_full:
                self._queue(files, sequence.block_hashes[index], copier.copy_out(slot), state.priority(index))

    def _queue(self, files: BlockFiles, block_hash: bytes, payload: Payload, priority: int) -> None:
        self._queued += 1
        self._queued_bytes += len(payload)
        self._writer.submit(self._write, files, block_hash, payload, priority)

    def _set_restorable(self, sequence: Sequence, num_blocks: int) -> None:
        num_blocks = min(num_blocks, sequence.num_reusable_tokens // self._block_size)
        state = self._states[sequence]
        if self._snapshots and not state.lookup:
            num_blocks = max((count for count in state.snapshots if count <= num_blocks), default=0)
        sequence.num_restorable_tokens = num_blocks * self._block_size

    def _missing(self, sequence: Sequence, state: _DiskState) -> list[int]:
        """Return the keys of a sequence's next reads, in the order in which they are copied in."""
        if not sequence.is_restoring:
            return []
        epoch, copied = state.copied
        first = max(
            sequence.num_computed_tokens // self._block_size, copied if epoch == sequence.epoch else 0
        )
        end = sequence.num_restorable_tokens // self._block_size
        blocks = range(first, end)[: self._read_ahead_blocks]
        return [*blocks, *([-end] if self._snapshots else [])][: self._read_ahead_blocks]

    def _finish_reads(self, sequence: Sequence, state: _DiskState) -> None:
        for key in self._missing(sequence, state):
            if key not in state.reads or not state.reads[key].done():
                return
            read = state.reads.pop(key)
            if error := read.exception():
                self._corrupt += isinstance(error, CorruptBlockFile)
                state.snapshots.discard(-key)
                if key >= 0:
                    state.num_stored = key  # the rest is computed, and written again
                self._set_restorable(sequence, state.num_stored)
                return
            if not self._copy_in(sequence, state, key, read.result()):
                self._set_restorable(sequence, key)
                return

    def _copy_in(self, sequence: Sequence, state: _DiskState, key: int, payload: Payload) -> bool:
        """Copy in a block or a snapshot, and commit what it completes. False if there is no room for it."""
        end = (-key if key < 0 else key + 1) * self._block_size
        if self._snapshots and key < 0:
            self._snapshots[1].copy_in(self._recurrent.slot_for_snapshot(sequence, end), payload)
        elif self._kv_cache.allocate_slots(sequence):  # a sliding window gets its blocks as it moves
            self._copier.copy_in(*_blocks(sequence, key), payload)
            state.copied = sequence.epoch, key + 1
            self._restored += 1
        else:
            return False
        if key < 0 or not self._snapshots:
            self._kv_cache.commit(sequence, end - sequence.num_computed_tokens)
        return True

    def _start_reads(self, sequence: Sequence, state: _DiskState) -> None:
        def read(key: int) -> Future[Payload]:
            if self._snapshots and key < 0:
                return self._in_background(self._snapshots[0].read, sequence.block_hashes[-key - 1])
            return self._in_background(self._files.read, sequence.block_hashes[key])

        state.reads = {key: state.reads.get(key) or read(key) for key in self._missing(sequence, state)}

    def _in_background(self, function: Callable[..., Result], *args: Any) -> Future[Result]:
        future, wakeup = self._readers.submit(function, *args), self._wakeup  # `self` would make a cycle
        future.add_done_callback(lambda _: wakeup.set())
        return future

    # The methods below run on the background threads.

    def _count_stored(self, block_hashes: list[bytes], state: _DiskState) -> int:
        """Count the leading blocks that have a file, and mark those as recently used."""
        for index, block_hash in enumerate(block_hashes):
            if not self._files.touch(block_hash, state.priority(index)):
                return index
            if self._snapshots and self._snapshots[0].touch(block_hash, state.priority(index)):
                state.snapshots.add(index + 1)
        return len(block_hashes)

    def _write(self, files: BlockFiles, block_hash: bytes, payload: Payload, priority: int) -> None:
        try:
            self._written += bool(self._if_writable(files.write, block_hash, payload, priority))
        finally:
            self._dequeued += 1
            self._dequeued_bytes += len(payload)

    def _if_writable(self, function: Callable[..., Result], *args: Any) -> Result | None:
        """Run a change to the folder. After one has failed, the cache is only read."""
        try:
            return function(*args) if self._writable else None
        except FileNotFoundError:  # the folder is being emptied by hand
            return None
        except OSError as error:
            self._writable = False
            logger.warning("The disk cache in %s is no longer written to: %s", self._files.folder, str(error))
            return None


def _blocks(sequence: Sequence, index: int) -> tuple[int, int]:
    """Return the ids of one of a sequence's blocks in the full-attention and the sliding-window layers."""
    return sequence.block_table[index], (sequence.window_table or sequence.block_table)[index]
