"""The pool of KV blocks, with the prefix cache's index."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A reference-counted set of block ids, in which full blocks can be found by their hash.

    A block that no sequence uses is evictable if it is in the prefix cache, and otherwise free.
    """

    def __init__(self, num_blocks: int) -> None:
        self._ref_counts = [0] * num_blocks
        self._free = list(reversed(range(num_blocks)))  # a stack, so that memory already touched is reused
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._hash_to_block: dict[bytes, int] = {}
        self._block_to_hash: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._evictable)

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._hash_to_block

    def find_prefix(self, block_hashes: Iterable[bytes]) -> list[int]:
        """Return the cached blocks with these hashes, up to the first miss."""
        blocks = []
        for block_hash in block_hashes:
            if block_hash not in self._hash_to_block:
                break
            blocks.append(self._hash_to_block[block_hash])
        return blocks

    def has_room(self, cached: list[int], num_new: int) -> bool:
        return num_new + sum(block in self._evictable for block in cached) <= self.num_available

    def allocate(self, cached: list[int], num_new: int) -> list[int] | None:
        """Take a reference to the `cached` blocks and `num_new` more. If there are too few, take none."""
        if not self.has_room(cached, num_new):
            return None
        for block in cached:
            self._evictable.pop(block, None)
        blocks = cached + [self._free.pop() if self._free else self._evict() for _ in range(num_new)]
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def reuse(self, block_hashes: list[bytes]) -> list[int]:
        """Take a reference to the cached blocks with these hashes, which always succeeds."""
        return self.allocate(self.find_prefix(block_hashes), 0) or []

    def cache_full_block(self, block: int, block_hash: bytes) -> None:
        """Add a block to the prefix cache, unless another with the same hash is already there."""
        if self._hash_to_block.setdefault(block_hash, block) == block:
            self._block_to_hash[block] = block_hash

    def uncache(self, block_hash: bytes) -> None:
        """Remove a block from the prefix cache, if it is there. It is free once no sequence uses it."""
        if (block := self._hash_to_block.pop(block_hash, None)) is not None:
            del self._block_to_hash[block]
            if block in self._evictable:
                del self._evictable[block]
                self._free.append(block)

    def release(self, blocks: list[int]) -> None:
        """Drop a reference to each block of one block table."""
        for block in reversed(blocks):  # a prefix's end is useless without its start, so it is evicted first
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                if block in self._block_to_hash:
                    self._evictable[block] = None
                else:
                    self._free.append(block)

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._hash_to_block[self._block_to_hash.pop(block)]
        return block
