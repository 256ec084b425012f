"""A bounded cache of experts, for a model that is larger than memory. Threads read the others from disk.

A step visits the layers in a cycle, in which the least recently used expert is the one needed soonest. So
the cache keeps the most often used ones instead. It saves their counts, and preloads them at the next start.
"""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from app.errors import LoadError
from app.kernels.cpu.expert_files import ExpertFile
from app.kernels.cpu.grouped import Mask
from app.kernels.cpu.jit import Ints
from app.kernels.cpu.linear import PART_FIELDS, Part, part_table
from app.kernels.cpu.weight_cache import UNREADABLE, Bytes
from app.sources.folders import write_atomically

READER_THREADS = 4
SAVE_INTERVAL_S = 30.0
USAGE_FILE, USAGE_VERSION = "expert_usage.json", 1
HALF_LIFE = 2000  # in steps: so many later, a use counts half, and the cache follows a change of topic
_MIN_SLOTS = 2  # of each size: one to compute with, and one to read into
# A slot's priority is its expert's count of uses, unless it is one of these.
_EMPTY, _EXPECTED, _IN_USE = -1.0, 1e30, np.inf


@dataclass
class _Entry:
    """An expert that has a slot."""

    slot: int
    read: Future[list[Part]]
    is_new: bool  # whether it was read for a step, and has not been used since


class _Slots:
    """The cache's buffers of one size."""

    def __init__(self, count: int, size: int) -> None:
        self.buffers: Bytes = np.empty((count, size), np.uint8)
        self.priorities = np.full(count, _EMPTY)
        self._owners: list[tuple[dict[int, _Entry], int] | None] = [None] * count

    def take(self, entries: dict[int, _Entry], expert: int, priority: float) -> int | None:
        """Give an expert the slot with the lowest priority, if that is below its own."""
        slot = int(self.priorities.argmin())
        if self.priorities[slot] >= priority:
            return None
        if owner := self._owners[slot]:
            read = owner[0].pop(owner[1]).read
            if not read.cancel():
                wait([read])  # it may still be writing to the buffer
        self._owners[slot] = entries, expert
        return slot


class StreamedExperts:
    """One projection of a layer's experts, as `Groups`. Only the engine's thread may call it."""

    slots: _Slots  # set when the cache starts

    def __init__(self, cache: "ExpertCache", file: ExpertFile) -> None:
        self.file, self.out_features = file, file.out_features
        self.table = np.zeros((len(file), file.max_parts, PART_FIELDS), np.int64)
        self.uses = np.zeros(len(file))
        self.entries: dict[int, _Entry] = {}
        self._cache = cache
        self._expected: set[int] = set()

    def prefetch(self, ids: Ints) -> None:
        self._cache.start()
        for expert in np.unique(ids).tolist():
            if self.fetch(expert, _EXPECTED):
                self._expected.add(expert)

    def passes(self, ids: Ints) -> Iterator[Mask]:
        """Yield the experts that are in memory first, so that the others are read meanwhile."""
        self._cache.start()
        chosen = np.unique(ids).tolist()
        self.uses *= 0.5 ** (1 / HALF_LIFE)
        self.uses[chosen] += 1
        self._release(self._expected.difference(chosen))
        self._expected.clear()
        remaining = sorted(chosen, key=lambda expert: expert not in self.entries)
        try:
            while remaining:
                held = [expert for expert in remaining if self.fetch(expert, _IN_USE)]
                ready = [expert for expert in held if self.entries[expert].read.done()] or held
                yield self._mask(ready)
                self._release(ready)
                remaining = [expert for expert in remaining if expert not in ready]
        finally:
            self._release(remaining)
        self._cache.save_usage(every_s=SAVE_INTERVAL_S)

    def fetch(self, expert: int, priority: float, is_new: bool = True) -> bool:
        """Start to read an expert, unless that was done. False if all slots have this priority or more."""
        entry = self.entries.get(expert)
        slot = entry.slot if entry else self.slots.take(self.entries, expert, priority)
        if slot is None:
            return False
        if entry is None:
            read = self._cache.submit(self._read, expert, self.slots.buffers[slot])
            self.entries[expert] = _Entry(slot, read, is_new)
        self.slots.priorities[slot] = priority
        return True

    def _mask(self, experts: list[int]) -> Mask:
        """Wait until some experts have been read, and count them as used."""
        for expert in experts:
            if (entry := self.entries[expert]).read.exception():  # the fault may have passed since
                entry.read = self._cache.submit(self._read, expert, self.slots.buffers[entry.slot])
            entry.read.result()
            self._cache.count(is_hit=not entry.is_new)
            entry.is_new = False
        mask = np.zeros(len(self.table), np.bool_)
        mask[experts] = True
        return mask

    def _release(self, experts: Iterable[int]) -> None:
        for expert in experts:
            if entry := self.entries.get(expert):
                self.slots.priorities[entry.slot] = self.uses[expert]

    def _read(self, expert: int, buffer: Bytes) -> list[Part]:
        parts = self.file.read(expert, buffer)
        self.table[expert] = 0
        self.table[expert, : len(parts)] = part_table(parts)
        return parts


class ExpertCache:
    """The buffers, threads and counters that all of a replica's `StreamedExperts` share."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._weights: list[StreamedExperts] = []
        self._readers = ThreadPoolExecutor(READER_THREADS, "expert-reader")
        self._is_started = False
        self._saved_at = time.monotonic()
        self._hits = self._misses = self._bytes = 0

    def add(self, file: ExpertFile) -> StreamedExperts:
        self._weights.append(StreamedExperts(self, file))
        return self._weights[-1]

    def start(self) -> None:
        """Share out the memory and fill it, once. The warm-up step does that, when all files are known."""
        if self._is_started:
            return
        self._is_started = True
        by_size = defaultdict(list)
        for weight in self._weights:
            by_size[weight.file.record_bytes].append(weight)
        totals = {size: sum(len(weight.file) for weight in weights) for size, weights in by_size.items()}
        if (spare := self._max_bytes - (least := _MIN_SLOTS * sum(by_size))) < 0:
            raise LoadError(f"`expert_cache_gb` must be at least {least / 2**30:.2g} for this model.")
        share = spare / max(1, sum(size * count for size, count in totals.items()) - least)
        self._load_usage()
        for size, weights in by_size.items():
            count = min(totals[size], _MIN_SLOTS + int(share * (totals[size] - _MIN_SLOTS)))
            self._preload(weights, _Slots(count, size))
            self._bytes += count * size

    def submit(
        self, read: Callable[[int, Bytes], list[Part]], expert: int, buffer: Bytes
    ) -> Future[list[Part]]:
        return self._readers.submit(read, expert, buffer)

    def count(self, is_hit: bool) -> None:
        self._hits += is_hit
        self._misses += not is_hit

    def stats(self) -> dict[str, int]:
        return {"expert_hits": self._hits, "expert_misses": self._misses, "expert_bytes": self._bytes}

    def save_usage(self, every_s: float = 0) -> None:
        """Save the counts beside the experts' files, unless they were saved less than `every_s` ago."""
        if self._is_started and time.monotonic() - self._saved_at >= every_s:
            self._saved_at = time.monotonic()
            uses = self._saved_uses()  # the other stages of a pipeline have theirs in the same file
            uses |= {weight.file.entry.name: weight.uses.round(2).tolist() for weight in self._weights}
            with suppress(OSError):
                write_atomically(
                    self._usage_path, json.dumps({"version": USAGE_VERSION, "uses": uses}).encode()
                )

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self.save_usage()
        self._is_started = False
        self._weights.clear()  # they refer back to this, and the cycle would keep the buffers in memory

    @property
    def _usage_path(self) -> Path:
        return self._weights[0].file.entry.with_name(USAGE_FILE)

    def _saved_uses(self) -> dict[str, list[float]]:
        with suppress(*UNREADABLE):
            if (saved := json.loads(self._usage_path.read_bytes()))["version"] == USAGE_VERSION:
                return dict(saved["uses"])
        return {}

    def _load_usage(self) -> None:
        saved = self._saved_uses()
        for weight in self._weights:
            with suppress(*UNREADABLE):
                weight.uses[:] = np.nan_to_num(saved[weight.file.entry.name]).clip(0, 2 * HALF_LIFE)

    def _preload(self, weights: list[StreamedExperts], slots: _Slots) -> None:
        """Fill some slots with the most used experts. With no counts, each layer gets its first ones."""
        experts = [(weight, expert) for weight in weights for expert in range(len(weight.file))]
        experts.sort(key=lambda each: (-each[0].uses[each[1]], each[1]))
        for weight in weights:
            weight.slots = slots
        for weight, expert in experts[: len(slots.buffers)]:
            weight.fetch(expert, weight.uses[expert], is_new=False)
        for weight, expert in experts[: len(slots.buffers)]:
            weight.entries[expert].read.result()
