"""The state of recurrent layers: a slot for each running sequence, and snapshots for the prefix cache.

A state cannot be rewound, or cut back to a shorter prefix. So a batch leaves a copy wherever a sequence may
have to go on from: after each draft token, and at the ends of the blocks where other requests are likely to
branch off. Those are the prompt's last block, the last that it shares with an earlier prompt, and the
output's latest.
"""

from dataclasses import dataclass, field

from app.engine.kv_cache.block_pool import BlockPool
from app.engine.kv_cache.layer_group import LayerGroup
from app.engine.sequence import Sequence
from app.kernels.interface import NO_STATE


@dataclass
class _Slots:
    """The slots that one sequence holds. A position is the number of tokens that a state has seen."""

    working: int  # is updated in place
    prompt_length: int
    wanted: set[int]  # the positions in the prompt to take snapshots at
    # Its other slots, by position: the state that it continues from, and those of batches in flight.
    held: dict[int, int]
    spare: list[int] = field(default_factory=list)  # for the next batch's draft tokens
    snapshots: list[int] = field(default_factory=list)  # the positions that it has added to the prefix cache


class RecurrentStates(LayerGroup):
    """A pool of state slots. A snapshot is cached under the hash of the block that it follows."""

    is_rewindable = False

    def __init__(self, num_slots: int, block_size: int) -> None:
        self.num_slots = num_slots
        self._pool = BlockPool(num_slots)
        self._block_size = block_size
        self._slots: dict[Sequence, _Slots] = {}

    def longest_prefix(self, hashes: list[bytes]) -> int:
        return next((count for count in range(len(hashes), 0, -1) if hashes[count - 1] in self._pool), 0)

    def admit(self, sequence: Sequence, hashes: list[bytes], num_reused: int) -> bool:
        size, length = self._block_size, len(sequence.tokens)
        if (slots := self._pool.allocate(self._pool.find_prefix(hashes[:num_reused][-1:]), 1)) is None:
            return False
        wanted = {len(hashes) * size, (length - 1) // size * size}
        held = {num_reused * size: slots[0]} if num_reused else {}
        self._slots[sequence] = _Slots(slots[-1], length, wanted, held)
        return True

    def allocate(self, sequence: Sequence, lookahead: int) -> bool:
        spare = self._slots[sequence].spare
        more = self._pool.allocate([], max(0, lookahead - len(spare)))
        spare += more or []
        return more is not None

    def state_slots(self, sequence: Sequence, num_tokens: int, num_drafts: int) -> list[int]:
        own, size = self._slots[sequence], self._block_size
        start = sequence.num_computed_tokens + sequence.num_in_flight_tokens
        slots, end = [own.held.get(start, own.working) if start else NO_STATE], start + num_tokens
        for position in range((start // size + 1) * size, end + 1, size):
            if position in own.wanted or position >= own.prompt_length:
                slots += [self.slot_for_snapshot(sequence, position)] * (position - start + 1 - len(slots))
        slots += [own.working] * (num_tokens + 1 - len(slots))
        for position in range(end + 1, end + 1 + num_drafts):
            own.held[position] = own.spare.pop()
            slots.append(own.held[position])
        self._pool.release(own.spare)
        own.spare = []
        return slots

    def slot_for_snapshot(self, sequence: Sequence, position: int) -> int:
        """Return a slot for the state at a block's end: a new one if there is room, or else its own."""
        own = self._slots[sequence]
        if new := self._pool.allocate([], 1):
            own.held[position] = new[0]
        return own.held.get(position, own.working)

    def commit(self, sequence: Sequence, filled: range) -> None:
        own = self._slots[sequence]
        for index in filled:
            if (position := (index + 1) * self._block_size) in own.held:
                self._cache_snapshot(sequence, position)
        self._release(own, [position for position in own.held if position < sequence.num_computed_tokens])

    def rewind(self, sequence: Sequence) -> None:
        if own := self._slots.get(sequence):
            self._release(own, [position for position in own.held if position > sequence.num_computed_tokens])

    def free(self, sequence: Sequence) -> None:
        if own := self._slots.pop(sequence, None):
            self._pool.release([own.working, *own.held.values(), *own.spare])

    def snapshots(self, sequence: Sequence) -> dict[int, int]:
        """Return the slots of a sequence's cached snapshots, by the index of the block before each."""
        own = self._slots.get(sequence)
        indices = [position // self._block_size - 1 for position in own.snapshots] if own else []
        return {
            index: slot
            for index in indices
            for slot in self._pool.find_prefix([sequence.block_hashes[index]])
        }

    def stats(self) -> dict[str, int]:
        return {
            "state_slots_used": self.num_slots - self._pool.num_available,
            "state_slots_total": self.num_slots,
        }

    def _cache_snapshot(self, sequence: Sequence, position: int) -> None:
        """Cache a snapshot. One in the output replaces the last, or a long output would evict all others."""
        own, size = self._slots[sequence], self._block_size
        if own.snapshots and own.snapshots[-1] > own.prompt_length:
            self._pool.uncache(sequence.block_hashes[own.snapshots.pop() // size - 1])
        self._pool.cache_full_block(own.held[position], sequence.block_hashes[position // size - 1])
        own.snapshots.append(position)

    def _release(self, own: _Slots, positions: list[int]) -> None:
        self._pool.release([own.held.pop(position) for position in positions])
