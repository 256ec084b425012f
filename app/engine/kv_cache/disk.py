"""The disk cache: a second tier of the prefix cache, which outlives eviction and restarts.

Background threads read and write the files, and see only copies of blocks. Only the engine's thread touches
the KV cache, so a sequence may be cancelled or preempted at any time: its pending reads are simply dropped.
"""

import logging
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple, Self, TypeVar

import torch

from app.config import DiskCacheConfig
from app.engine.kv_cache.block_files import BlockFiles, CorruptBlockFile, Payload
from app.engine.kv_cache.manager import KVCacheManager
from app.engine.sequence import Sequence
from app.kernels.interface import kv_bytes
from app.models.interface import Decoder

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

WRITE_QUEUE_BYTES = 256 * 2**20
READ_AHEAD_BYTES = 32 * 2**20  # for one sequence, and so the most that is copied in for it between steps
READER_THREADS = 2


class BlockCopier:
    """A copier between a KV block, which is spread over all layers' tensors, and a byte array on the host."""

    def __init__(self, decoder: Decoder) -> None:
        kernels = decoder.kernels
        views = [view for cache in decoder.kv_caches for view in kernels.kv_block_views(cache)]
        shapes = [tuple(view.shape[1:]) for view in views]
        self._tensors = [view.view(len(view), -1) for view in views]  # [blocks, values]
        self._widths = [tensor.shape[1] for tensor in self._tensors]
        self.block_bytes = sum(self._widths) * kernels.kv_dtype.itemsize
        self._buffer = self._tensors[0].new_empty(sum(self._widths))  # up front, as a GPU may fill up
        self.layout = f"{kernels.name} {kernels.device.type} {kernels.kv_dtype} {sys.byteorder} {shapes}"

        # Kernels never write their padding, so it would carry whatever the process had there into files.
        if self.block_bytes > kv_bytes(
            decoder.kv_values_per_token * kernels.block_size, decoder.head_dim, kernels.kv_dtype
        ):
            for tensor in self._tensors:
                tensor.zero_()

    def copy_out(self, block: int) -> Payload:
        torch.cat([tensor[block] for tensor in self._tensors], out=self._buffer)
        return self._buffer.to("cpu", copy=True).view(torch.uint8).numpy()

    def copy_in(self, block: int, payload: Payload) -> None:
        values = self._buffer.copy_(torch.from_numpy(payload).view(self._buffer.dtype))
        for tensor, part in zip(self._tensors, values.split(self._widths), strict=True):
            tensor[block] = part


class DiskStorage(NamedTuple):
    """What a disk cache moves blocks between: its files, and the model's KV tensors."""

    files: BlockFiles
    copier: BlockCopier

    @classmethod
    def from_config(cls, config: DiskCacheConfig, decoder: Decoder) -> Self:
        folder, copier = Path(config.path).expanduser().absolute(), BlockCopier(decoder)
        return cls(BlockFiles(folder, int(config.max_gb * 2**30), copier.layout, copier.block_bytes), copier)


@dataclass
class _DiskState:
    """What the disk cache knows about one sequence."""

    arrived_ns: int = field(default_factory=time.time_ns)
    lookup: Future[int] | None = None  # gives `num_stored`, which is unknown until then
    num_stored: int = 0  # how many of its leading blocks have a file, or are queued for one
    reads: dict[int, Future[Payload]] = field(default_factory=dict)  # by block index

    def priority(self, index: int) -> int:
        """Make each block seem a microsecond older than the last, so that a prefix's end is evicted first."""
        return self.arrived_ns - 1000 * index


class DiskCache:
    """A cache that saves the blocks that sequences fill, and restores those that are missing from memory.

    `wakeup` is set when `restore` has something new to work with.
    """

    def __init__(self, storage: DiskStorage, kv_cache: KVCacheManager, wakeup: Event) -> None:
        self._files, self._copier = storage
        self._kv_cache = kv_cache
        self._block_size = kv_cache.block_size
        self._wakeup = wakeup
        self._states: dict[Sequence, _DiskState] = {}
        self._read_ahead_blocks = max(1, READ_AHEAD_BYTES // self._copier.block_bytes)
        self._max_pending_writes = max(1, WRITE_QUEUE_BYTES // self._copier.block_bytes)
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
            if self._queued - self._dequeued >= self._max_pending_writes:
                return  # the queue is full, so the rest wait in the KV cache for a later step
            payload = self._copier.copy_out(sequence.block_table[index])
            self._queued += 1
            self._writer.submit(self._write, sequence.block_hashes[index], payload, state.priority(index))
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

    def _set_restorable(self, sequence: Sequence, num_blocks: int) -> None:
        num_blocks = min(num_blocks, sequence.num_reusable_tokens // self._block_size)
        sequence.num_restorable_tokens = num_blocks * self._block_size

    def _finish_reads(self, sequence: Sequence, state: _DiskState) -> None:
        index = sequence.num_computed_tokens // self._block_size
        while index in state.reads and state.reads[index].done():
            read = state.reads.pop(index)
            if error := read.exception():
                self._corrupt += isinstance(error, CorruptBlockFile)
                state.num_stored = index  # the rest is computed, and then written again
                self._set_restorable(sequence, index)
                return
            self._copier.copy_in(sequence.block_table[index], read.result())
            index += 1
            self._kv_cache.commit(sequence, index * self._block_size - sequence.num_computed_tokens)
            self._restored += 1

    def _start_reads(self, sequence: Sequence, state: _DiskState) -> None:
        size, hashes = self._block_size, sequence.block_hashes
        missing = range(sequence.num_computed_tokens // size, sequence.num_restorable_tokens // size)
        state.reads = {
            index: state.reads.get(index) or self._in_background(self._files.read, hashes[index])
            for index in missing[: self._read_ahead_blocks]
        }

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
        return len(block_hashes)

    def _write(self, block_hash: bytes, payload: Payload, priority: int) -> None:
        try:
            self._written += bool(self._if_writable(self._files.write, block_hash, payload, priority))
        finally:
            self._dequeued += 1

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
