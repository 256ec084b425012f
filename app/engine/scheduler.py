"""What each step computes: a token for every decoding sequence, then prefill chunks up to a budget."""

from collections import deque
from dataclasses import dataclass, field

from app.engine.kv_cache.block_pool import BlockPool, block_key, root_key


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then what has been generated
    fingerprint: str  # of the weights that compute it; KV is shared only under the same one
    limit: int  # the length at which it ends, at the latest
    scored: int = 0  # how many tokens' logits are wanted too, which no cache holds
    salt: str | None = None  # KV is shared only under the same one, too
    computed: int = 0  # how many tokens have their KV in `blocks`
    in_flight: int = 0  # how many more are in steps that have begun and not yet ended
    restorable: int = 0  # up to where the disk cache may have it, so that computing should wait
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its full blocks

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed - self.in_flight

    @property
    def scoring(self) -> bool:
        return len(self.tokens) <= self.scored

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cache. Those whose logits are wanted may not."""
        return 0 if self.scoring else len(self.tokens) - 1

    @property
    def restoring(self) -> bool:
        return self.computed < self.restorable


class Scheduler:
    """First come, first served. When blocks run out the newest sequence yields its own, so the oldest always
    moves on and none starves, provided that each alone fits the pool."""

    def __init__(self, pool: BlockPool, block_size: int, prefill_budget: int, depth: int = 1) -> None:
        self.pool = pool
        self.block_size = block_size
        self.prefill_budget = prefill_budget
        self.depth = depth  # how many steps may be in flight
        self.running: list[Sequence] = []  # oldest first, and all older than any that waits
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self.row_limit: int | None = None  # of a step, for a while after one has run out of memory

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self._release(sequence)

    def schedule(self) -> dict[Sequence, int]:
        """The next step: how many of its pending tokens each sequence computes."""
        index = 0
        while index < len(self.running) and self._grow(self.running[index]):
            index += 1
        # A prompt is sure of only half the budget, so that a long one does not shut out all behind it.
        half = (self.prefill_budget + 1) // 2
        prompts = [sequence for sequence in self.running if sequence.pending > 1]
        while sum(min(prompt.pending, half) for prompt in prompts) < self.prefill_budget and self._admit():
            prompts.append(self.running[-1])
        prompts = [prompt for prompt in prompts if not prompt.restoring]

        # Were they all in one step, a pipeline would have work for only one stage at a time.
        share = -(-len(self.running) // self.depth)
        decoding = [sequence for sequence in self.running if sequence.pending == 1][:share][: self.row_limit]
        step, budget = dict.fromkeys(self.running, 0) | dict.fromkeys(decoding, 1), self.prefill_budget
        if self.row_limit:
            budget = min(budget, self.row_limit - len(decoding))
        for most in (half, self.prefill_budget):
            for prompt in prompts:
                more = min(min(prompt.pending, most) - step[prompt], budget)
                step[prompt] += more
                budget -= more
        return {sequence: count for sequence, count in step.items() if count}

    def shrink_steps(self, step: dict[Sequence, int]) -> bool:
        """Take a step back, and halve those to come. False if they can be no smaller."""
        for sequence in step:
            # In a new list, so that the later steps in flight, which lack this one's KV, no longer stand.
            sequence.in_flight, sequence.blocks = 0, list(sequence.blocks)
        rows, was_limited = sum(step.values()), self.row_limit is not None
        self.row_limit = max(1, rows // 2)
        return rows > 1 or not was_limited

    def grow_steps(self) -> None:
        """Slowly, so that few steps are lost if memory stays short."""
        if self.row_limit:
            self.row_limit += 1 + self.row_limit // 32
            if self.row_limit > self.prefill_budget + len(self.running):
                self.row_limit = None

    def reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for more tokens than a running sequence has, if that takes nobody's blocks."""
        blocks = self.pool.acquire([], self._missing(len(sequence.tokens) + tokens, sequence.blocks))
        sequence.blocks += blocks or []
        return blocks is not None

    def advance(self, sequence: Sequence, count: int) -> None:
        """Record that `count` more tokens have their KV, and offer the blocks that this filled for reuse."""
        before = sequence.computed // self.block_size
        sequence.computed += count
        keys = self.keys(sequence, sequence.computed)
        for index in range(before, len(keys)):
            self.pool.publish(sequence.blocks[index], keys[index])

    def keys(self, sequence: Sequence, tokens: int) -> list[bytes]:
        """The keys of the full blocks among a sequence's first `tokens`."""
        keys, size = sequence.keys, self.block_size
        for index in range(len(keys), tokens // size):
            parent = keys[-1] if keys else root_key(sequence.fingerprint, sequence.salt)
            keys.append(block_key(parent, sequence.tokens[index * size : (index + 1) * size]))
        return keys[: tokens // size]

    def _grow(self, sequence: Sequence) -> bool:
        while not self.reserve(sequence, 0):
            newest = self.running.pop()
            self._release(newest)
            self.waiting.appendleft(newest)
            self.preemptions += 1
            if newest is sequence:
                return False
        return True

    def _admit(self) -> bool:
        if not self.waiting:
            return False
        sequence = self.waiting[0]
        cached = self.pool.find(self.keys(sequence, sequence.reusable))
        blocks = self.pool.acquire(cached, self._missing(len(sequence.tokens), cached))
        if blocks is None:
            return False
        sequence.blocks, sequence.computed = blocks, len(cached) * self.block_size
        self.running.append(self.waiting.popleft())
        return True

    def _missing(self, tokens: int, blocks: list[int]) -> int:
        return max(0, -(-tokens // self.block_size) - len(blocks))

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.in_flight = [], 0, 0
