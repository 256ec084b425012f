"""The KV cache manager, which maps sequences to blocks. It handles block ids and hashes, never tensors."""

import hashlib
from array import array

from app.engine.kv_cache.block_pool import BlockPool
from app.engine.kv_cache.layer_group import LayerGroup
from app.engine.sequence import PrefixCacheKey, Sequence
from app.kernels.interface import Span


def hash_cache_key(key: PrefixCacheKey) -> bytes:
    """Return the parent hash of a sequence's first block."""
    quoted = ascii((key.fingerprint, key.salt, *key.extra_keys))  # so that no two keys read alike
    return hashlib.sha256(quoted.encode()).digest()


def hash_block(parent_hash: bytes, tokens: list[int]) -> bytes:
    """Return a full block's hash, which covers its tokens and, through its parent's, all before them."""
    return hashlib.sha256(parent_hash + array("i", tokens).tobytes()).digest()


class KVCacheManager:
    """The owner of the block pool and of every sequence's block table.

    The scheduler, speculation, the out-of-memory retry and the disk cache change a sequence's KV only through
    it. Full-attention layers share one block table. A `group` manages sliding-window or recurrent layers.
    """

    def __init__(self, num_blocks: int, block_size: int, group: LayerGroup | None = None) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.group = group or LayerGroup()
        self._pool = BlockPool(num_blocks)

    @property
    def num_used_blocks(self) -> int:
        return self.num_blocks - self._pool.num_available

    def admit(self, sequence: Sequence) -> bool:
        """Give a waiting sequence its longest cached prefix, and room for the rest, or else nothing."""
        num_reusable = sequence.num_reusable_tokens // self.block_size
        cached = self._pool.find_prefix(self.block_hash(sequence, index) for index in range(num_reusable))
        hashes = sequence.block_hashes[: len(cached)]
        num_reused = self.group.longest_prefix(hashes)
        num_new = -(-len(sequence.tokens) // self.block_size) - num_reused
        if not self._pool.has_room(cached[:num_reused], num_new):
            return False
        sequence.num_computed_tokens = num_reused * self.block_size
        if not (
            self.group.admit(sequence, hashes, num_reused) and self.group.allocate(sequence, lookahead=0)
        ):
            self.free(sequence)
            return False
        sequence.block_table = self._pool.allocate(cached[:num_reused], num_new) or []
        return True

    def allocate_slots(self, sequence: Sequence, lookahead: int = 0) -> bool:
        """Give a running sequence a slot for each token and `lookahead` more. False if there is no room."""
        num_blocks = -(-(len(sequence.tokens) + lookahead) // self.block_size)
        blocks = self._pool.allocate([], max(0, num_blocks - len(sequence.block_table)))
        sequence.block_table += blocks or []
        return blocks is not None and self.group.allocate(sequence, lookahead)

    def next_span(self, sequence: Sequence, num_tokens: int, num_drafts: int) -> Span:
        """Return the span of a sequence's next tokens and draft tokens, and count them as in flight."""
        start, length = sequence.num_computed_tokens + sequence.num_in_flight_tokens, num_tokens + num_drafts
        state_slots = self.group.state_slots(sequence, num_tokens, num_drafts)
        sequence.num_in_flight_tokens += length
        return sequence.span(start, length, state_slots)

    def commit(self, sequence: Sequence, num_tokens: int) -> None:
        """Count a sequence's next tokens as computed, and add the blocks they fill to the prefix cache."""
        num_full_blocks = sequence.num_computed_tokens // self.block_size
        sequence.num_computed_tokens += num_tokens
        # Tokens restored from disk were never in flight.
        sequence.num_in_flight_tokens = max(0, sequence.num_in_flight_tokens - num_tokens)
        filled = range(num_full_blocks, sequence.num_computed_tokens // self.block_size)
        for index in filled:
            self._pool.cache_full_block(sequence.block_table[index], self.block_hash(sequence, index))
        self.group.commit(sequence, filled)

    def rewind(self, sequence: Sequence) -> None:
        """Discard the KV of a sequence's tokens in flight: those of a rejected draft or a failed batch.

        Nothing has to be erased. The sequence keeps the slots, and its next batch overwrites them.
        """
        sequence.num_in_flight_tokens = 0
        self.group.rewind(sequence)

    def invalidate(self, sequence: Sequence) -> None:
        """Rewind a sequence, and void its batches in flight, which build on the KV that is discarded."""
        self.rewind(sequence)
        sequence.epoch += 1

    def free(self, sequence: Sequence) -> None:
        """Take back all of a sequence's blocks. The full ones stay in the prefix cache until evicted."""
        self._pool.release(sequence.block_table)
        self.group.free(sequence)
        sequence.block_table, sequence.num_computed_tokens = [], 0
        self.invalidate(sequence)

    def block_hash(self, sequence: Sequence, index: int) -> bytes:
        """Return the hash of one of a sequence's full blocks, whether or not it has been computed."""
        hashes, size = sequence.block_hashes, self.block_size
        for start in range(len(hashes) * size, (index + 1) * size, size):
            parent_hash = hashes[-1] if hashes else hash_cache_key(sequence.cache_key)
            for image in sequence.images:  # all images have the same tokens
                if image.start < start + size and image.end > start:
                    parent_hash = hashlib.sha256(parent_hash + image.key + b"%d" % image.start).digest()
            hashes.append(hash_block(parent_hash, sequence.tokens[start : start + size]))
        return hashes[index]
