"""The KV blocks of sliding-window layers, which a sequence gives back as they fall behind its window."""

from app.engine.kv_cache.block_pool import BlockPool
from app.engine.kv_cache.layer_group import LayerGroup
from app.engine.sequence import Sequence
from app.kernels.interface import NO_BLOCK


class SlidingWindowBlocks(LayerGroup):
    """A pool of blocks for those layers alone. It fills each sequence's `window_table`.

    A sequence gets blocks only for its next `max_chunk` tokens, so a prompt may be far longer than the pool.
    """

    def __init__(self, num_blocks: int, block_size: int, window: int, max_chunk: int) -> None:
        self.num_blocks = num_blocks
        self._pool = BlockPool(num_blocks)
        self._block_size, self._window = block_size, window
        self._max_chunk = max(max_chunk, block_size)  # the disk cache restores whole blocks

    def longest_prefix(self, hashes: list[bytes]) -> int:
        """A prefix can be reused if the blocks of its last window are cached."""
        longest = run = 0
        for count, block_hash in enumerate(hashes, 1):
            run = run + 1 if block_hash in self._pool else 0
            if run >= count - self._first_needed(count * self._block_size):
                longest = count
        return longest

    def admit(self, sequence: Sequence, hashes: list[bytes], num_reused: int) -> bool:
        first = self._first_needed(num_reused * self._block_size)
        sequence.window_table = [NO_BLOCK] * first + self._pool.reuse(hashes[first:num_reused])
        return True

    def allocate(self, sequence: Sequence, lookahead: int) -> bool:
        table, index = sequence.window_table, self._first_needed(sequence.num_computed_tokens)
        while (index := index - 1) >= 0 and table[index] != NO_BLOCK:
            self._pool.release([table[index]])
            table[index] = NO_BLOCK
        end = len(sequence.tokens) - max(0, sequence.num_pending_tokens - self._max_chunk) + lookahead
        blocks = self._pool.allocate([], max(0, -(-end // self._block_size) - len(table)))
        table += blocks or []
        return blocks is not None

    def commit(self, sequence: Sequence, filled: range) -> None:
        for index in filled:
            self._pool.cache_full_block(sequence.window_table[index], sequence.block_hashes[index])

    def free(self, sequence: Sequence) -> None:
        self._pool.release([block for block in sequence.window_table if block != NO_BLOCK])
        sequence.window_table = []

    def stats(self) -> dict[str, int]:
        return {
            "window_blocks_used": self.num_blocks - self._pool.num_available,
            "window_blocks_total": self.num_blocks,
        }

    def _first_needed(self, position: int) -> int:
        """Return the index of the first block that the token at `position` attends to."""
        return max(0, position + 1 - self._window) // self._block_size
