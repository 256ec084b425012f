"""The stored responses of the Responses API. They are kept in memory, up to a size and an age."""

import time
from collections import Counter, OrderedDict
from dataclasses import dataclass

from app.config import ResponseStoreConfig

_OVERHEAD_BYTES = 512  # of an entry or an index entry, apart from its JSON


@dataclass(frozen=True)
class StoredResponse:
    """A response as JSON, with everything that went before it, so that it needs no earlier one."""

    id: str
    response: bytes
    input_items: bytes
    output_items: dict[str, bytes]  # by id

    @property
    def nbytes(self) -> int:
        parts = [self.response, self.input_items, *self.output_items.values()]
        return sum(len(part) + _OVERHEAD_BYTES for part in parts)


class ResponseStore:
    """Holds responses for the key that made them, which is their `owner`. The oldest are dropped first."""

    def __init__(self, config: ResponseStoreConfig | None) -> None:
        self._max_bytes = config.max_mib * 2**20 if config else 0
        self._ttl_s = config.ttl_s if config else 0
        self._nbytes = Counter[str]()  # by owner
        self._responses: OrderedDict[tuple[str, str], tuple[float, StoredResponse]] = OrderedDict()
        self._items: dict[tuple[str, str], bytes] = {}

    async def put(self, owner: str, stored: StoredResponse) -> bool:
        """Store a response, and return whether there was room for it."""
        if stored.nbytes > self._max_bytes:
            return False
        self._responses[owner, stored.id] = time.monotonic() + self._ttl_s, stored
        self._items |= {(owner, item_id): item for item_id, item in stored.output_items.items()}
        self._nbytes[owner] += stored.nbytes
        self.evict()
        return True

    async def get(self, owner: str, response_id: str) -> StoredResponse | None:
        self.evict()
        _, stored = self._responses.get((owner, response_id), (0, None))
        return stored

    async def get_items(self, owner: str, item_ids: list[str]) -> dict[str, bytes]:
        """Return those of the output items that are stored, by id."""
        self.evict()
        return {item_id: item for item_id in item_ids if (item := self._items.get((owner, item_id)))}

    async def delete(self, owner: str, response_id: str) -> bool:
        """Remove a response, and return whether it was there."""
        self.evict()
        return self._remove(owner, response_id)

    def evict(self) -> None:
        """Drop the responses that have expired, and beyond the size limit the oldest of whoever has most."""
        while self._responses:
            key, (expiry, _) = next(iter(self._responses.items()))
            if expiry > time.monotonic():
                break
            self._remove(*key)
        while self._nbytes.total() > self._max_bytes:
            [(owner, _)] = self._nbytes.most_common(1)
            self._remove(*next(key for key in self._responses if key[0] == owner))

    def _remove(self, owner: str, response_id: str) -> bool:
        _, stored = self._responses.pop((owner, response_id), (0, None))
        if stored:
            self._nbytes -= {owner: stored.nbytes}
            for item_id in stored.output_items:
                del self._items[owner, item_id]
        return stored is not None
