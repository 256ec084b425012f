"""Who holds which KV block, and which blocks' contents can be reused. Integers and hashes, no tensors."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable


def root_key(fingerprint: str, salt: str | None) -> bytes:
    """Where a chain of keys starts: at the weights that compute it and the tenant that it is for."""
    return hashlib.sha256(ascii((fingerprint, salt)).encode()).digest()  # quoted, so no two pairs read alike


def block_key(parent: bytes, tokens: list[int]) -> bytes:
    """What a full block holds: its own tokens and, through its parent's key, all before them."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))  # a stack, so that memory already touched is used again
        self._idle: OrderedDict[int, None] = OrderedDict()  # unheld but worth keeping, oldest first
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest prefix of `keys` that is cached."""
        found = []
        for key in keys:
            if key not in self._blocks:
                break
            found.append(self._blocks[key])
        return found

    def acquire(self, cached: list[int], fresh: int) -> list[int] | None:
        """Hold the `cached` blocks and `fresh` more. If there are not enough, hold none."""
        if fresh + sum(block in self._idle for block in cached) > self.free:
            return None
        for block in cached:
            self._idle.pop(block, None)
        blocks = cached + [self._blank.pop() if self._blank else self._evict() for _ in range(fresh)]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        """Offer a full block to other sequences."""
        if self._blocks.setdefault(key, block) == block:
            self._keys[block] = key

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a prefix's end is useless without its start, so it is evicted first
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._blocks[self._keys.pop(block)]
        return block
