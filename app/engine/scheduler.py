"""The scheduler, which picks the sequences and the number of tokens in each batch. It has no tensors."""

from bisect import insort
from collections import deque
from itertools import count
from operator import attrgetter

from app.engine.kv_cache.manager import KVCacheManager
from app.engine.sequence import Sequence

Schedule = dict[Sequence, int]  # how many of its pending tokens each sequence computes in one batch
_ORDER = attrgetter("priority", "arrival")


class Scheduler:
    """A scheduler with continuous batching and chunked prefill. It serves by priority, and then by arrival.

    When blocks run out, the last sequence in that order is preempted and later recomputed. The first always
    makes progress, so among equal priorities none starves, provided that each alone fits in the KV cache.
    """

    def __init__(
        self,
        kv_cache: KVCacheManager,
        prefill_budget: int,
        max_in_flight: int = 1,
        max_batch_tokens: int | None = None,
    ) -> None:
        self.kv_cache = kv_cache
        self.prefill_budget = prefill_budget  # prompt tokens in one batch
        self.max_in_flight = max_in_flight  # batches
        self.max_batch_tokens = max_batch_tokens  # a limit that decoded tokens count against too
        self.running: list[Sequence] = []  # this and `waiting` are in `_ORDER`
        self.waiting: deque[Sequence] = deque()
        self.num_preemptions = 0
        self._arrivals = count()
        self.oom_limit: int | None = None  # tokens in a batch, for a while after one has run out of memory

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        insort(self.waiting, sequence, key=_ORDER)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.is_running else self.waiting).remove(sequence)
        self.kv_cache.free(sequence)

    def schedule(self) -> Schedule:
        """Pick the next batch: a token for each decoding sequence, then prefill chunks up to the budget."""
        self._allocate_or_preempt()

        # A prompt is guaranteed only half the budget, so that a long one does not block all behind it.
        half = (self.prefill_budget + 1) // 2
        prefills = [s for s in self.running if s.num_pending_tokens > 1 and not s.awaits_images]
        while sum(min(s.num_pending_tokens, half) for s in prefills) < self.prefill_budget:
            if not (admitted := self._admit()):
                break
            if not admitted.awaits_images:
                prefills.append(admitted)
        prefills = [sequence for sequence in prefills if not sequence.is_restoring]

        # With all decodes in one batch, a pipeline would have work for only one stage at a time.
        max_decodes = -(-len(self.running) // self.max_in_flight)
        decodes = [sequence for sequence in self.running if sequence.num_pending_tokens == 1][:max_decodes]
        budget = self.prefill_budget
        for limit in filter(None, [self.max_batch_tokens, self.oom_limit]):
            decodes = decodes[:limit]
            budget = min(budget, limit - len(decodes))

        schedule = dict.fromkeys(self.running, 0) | dict.fromkeys(decodes, 1)
        for max_chunk in (half, self.prefill_budget):
            for sequence in prefills:
                extra = min(min(sequence.num_pending_tokens, max_chunk) - schedule[sequence], budget)
                schedule[sequence] += extra
                budget -= extra
        schedule |= {s: s.chunk_length(schedule[s]) for s in prefills if s.images}
        return {sequence: num_tokens for sequence, num_tokens in schedule.items() if num_tokens}

    def back_off(self, schedule: Schedule) -> bool:
        """Undo a batch that ran out of memory, and halve the next ones. False if they can be no smaller."""
        for sequence in schedule:
            if self.kv_cache.group.is_rewindable:
                self.kv_cache.invalidate(sequence)
            else:
                self._preempt(sequence)
        num_tokens, was_limited = sum(schedule.values()), self.oom_limit is not None
        self.oom_limit = max(1, num_tokens // 2)
        return num_tokens > 1 or not was_limited

    def relax_oom_limit(self) -> None:
        """Let batches grow again after a success: slowly, so that few are lost if memory stays short."""
        if self.oom_limit:
            self.oom_limit += 1 + self.oom_limit // 32
            if self.oom_limit > self.prefill_budget + len(self.running):
                self.oom_limit = None

    def _allocate_or_preempt(self) -> None:
        """Give each running sequence a slot for its latest token, preempting the last to free blocks."""
        index = 0
        while index < len(self.running):
            if self.kv_cache.allocate_slots(self.running[index]):
                index += 1
            else:
                self._preempt(self.running[-1])

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.kv_cache.free(sequence)
        insort(self.waiting, sequence, key=_ORDER)
        self.num_preemptions += 1

    def _admit(self) -> Sequence | None:
        """Move the first waiting sequence to `running`, if there are blocks for all of its tokens."""
        if not self.waiting:
            return None
        sequence = self.waiting[0]
        if not self.kv_cache.admit(sequence):
            return None
        insort(self.running, self.waiting.popleft(), key=_ORDER)
        return sequence
