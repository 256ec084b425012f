"""The policy for how many tokens to draft."""

import logging
from weakref import WeakKeyDictionary

from app.engine.kv_cache.manager import KVCacheManager
from app.engine.scheduler import Schedule
from app.engine.sequence import Sequence
from app.engine.speculation.drafter import Computed, Drafter, Drafts

logger = logging.getLogger(__name__)

# The cost of one more token in a batch, as a fraction of a step. It is low, as reading the weights dominates.
VERIFY_COST = 0.15


class Speculator:
    """The policy for how many tokens to draft: no more than a batch has room for, and only while they pay."""

    def __init__(self, drafter: Drafter, kv_cache: KVCacheManager, max_tokens: int, full_batch: int) -> None:
        self.num_drafted = self.num_accepted = 0
        self._drafter = drafter
        self._kv_cache = kv_cache
        self._max_tokens = max_tokens  # in one draft
        self._full_batch = full_batch  # the number of tokens at which a batch becomes compute-bound
        self._acceptance_rates = WeakKeyDictionary[Sequence, float]()  # moving averages

    def propose(self, schedule: Schedule) -> Drafts:
        """Return draft tokens for the decoding sequences of a batch. None is preempted to make room."""
        room = (self._full_batch - sum(schedule.values())) // len(schedule)
        counts = {}
        for sequence in schedule:
            if room > 0 and sequence.num_pending_tokens == 1:
                count = min(room, self._draft_length(sequence), sequence.num_remaining_tokens - 1)
                if count > 0 and self._kv_cache.allocate_slots(sequence, lookahead=count):
                    counts[sequence] = count
        return self._drafter.propose(counts)

    def observe(self, batch: list[Computed]) -> None:
        """Show the drafter some sequences of the latest batch. A failure only makes its drafts worse."""
        try:
            self._drafter.observe(batch)
        except Exception:
            logger.exception("The drafter could not follow a batch")

    def accept(self, sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
        """Keep the KV of the accepted draft tokens, roll back the rest, and update the acceptance rate."""
        self._kv_cache.commit(sequence, num_accepted)
        self._kv_cache.rewind(sequence)
        self.num_drafted += num_drafted
        self.num_accepted += num_accepted
        for accepted in [True] * num_accepted + [False] * (num_accepted < num_drafted):
            self._acceptance_rates[sequence] += 0.15 * (accepted - self._acceptance_rates[sequence])

    def _draft_length(self, sequence: Sequence) -> int:
        """Count the draft tokens worth their cost. The nth saves a step only if all n are accepted."""
        rate, cost = self._acceptance_rates.setdefault(sequence, 0.7), self._drafter.cost + VERIFY_COST
        count = sum(rate**n > cost for n in range(1, self._max_tokens + 1))
        if count == 0:
            self._acceptance_rates[sequence] += 0.005  # the text may become easier, so try again before long
        return count
