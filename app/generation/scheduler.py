"""What each step computes: a token for every decoding sequence, then prefill chunks up to a budget."""

from collections import deque
from dataclasses import dataclass, field

from app.generation.blocks import BlockPool, block_key


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then what has been generated
    fingerprint: str  # of the weights that compute it; KV is shared only under the same one
    computed: int = 0  # how many tokens have their KV in `blocks`
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its full blocks

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


class Scheduler:
    """First come, first served. When blocks run out the newest sequence yields its own, so the oldest always
    moves on and none starves, provided that each alone fits the pool."""

    def __init__(self, pool: BlockPool, block_size: int, prefill_budget: int) -> None:
        self.pool = pool
        self.block_size = block_size
        self.prefill_budget = prefill_budget
        self.running: list[Sequence] = []  # oldest first, and all older than any that waits
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self._release(sequence)

    def schedule(self) -> dict[Sequence, int]:
        """The next step: how many of its pending tokens each sequence computes."""
        step: dict[Sequence, int] = {}
        budget = self.prefill_budget
        while (sequence := self._next(len(step), budget)) is not None:
            if sequence.pending == 1:
                step[sequence] = 1
            else:
                step[sequence] = min(sequence.pending, budget)
                budget -= step[sequence]
        return {sequence: count for sequence, count in step.items() if count}

    def advance(self, sequence: Sequence, count: int) -> None:
        """Record that `count` more tokens have their KV, and offer the blocks that this filled for reuse."""
        before = sequence.computed // self.block_size
        sequence.computed += count
        keys = self._keys(sequence, sequence.computed)
        for index in range(before, len(keys)):
            self.pool.publish(sequence.blocks[index], keys[index])

    def _next(self, index: int, budget: int) -> Sequence | None:
        """The sequence at this place in line, with blocks for all its tokens, if there is room for it."""
        if index < len(self.running):
            sequence = self.running[index]
            return sequence if self._grow(sequence) else None
        return self._admit() if self.waiting and budget else None

    def _grow(self, sequence: Sequence) -> bool:
        while (blocks := self.pool.acquire([], self._missing(sequence, sequence.blocks))) is None:
            newest = self.running.pop()
            self._release(newest)
            self.waiting.appendleft(newest)
            self.preemptions += 1
            if newest is sequence:
                return False
        sequence.blocks += blocks
        return True

    def _admit(self) -> Sequence | None:
        sequence = self.waiting[0]
        cached = self.pool.find(self._keys(sequence, len(sequence.tokens) - 1))  # the last one gives logits
        blocks = self.pool.acquire(cached, self._missing(sequence, cached))
        if blocks is None:
            return None
        sequence.blocks, sequence.computed = blocks, len(cached) * self.block_size
        self.running.append(self.waiting.popleft())
        return sequence

    def _missing(self, sequence: Sequence, blocks: list[int]) -> int:
        return -(-len(sequence.tokens) // self.block_size) - len(blocks)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0

    def _keys(self, sequence: Sequence, tokens: int) -> list[bytes]:
        """The keys of the full blocks among a sequence's first `tokens`."""
        keys, size = sequence.keys, self.block_size
        for index in range(len(keys), tokens // size):
            parent = keys[-1] if keys else sequence.fingerprint.encode()
            keys.append(block_key(parent, sequence.tokens[index * size : (index + 1) * size]))
        return keys[: tokens // size]
