"""A cache of images' pixels or features, which is bounded by their size."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

Value = TypeVar("Value")


class SizedCache(Generic[Value]):
    """A thread-safe LRU cache of up to `max_size`. It keeps its newest value, however large that is."""

    def __init__(self, max_size: int) -> None:
        self.size, self._max_size = 0, max_size
        self._entries = OrderedDict[bytes, tuple[Value, int]]()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def discard(self, key: bytes) -> None:
        with self._lock:
            self.size -= self._entries.pop(key, (None, 0))[1]

    def put(self, key: bytes, value: Value, size: int = 1) -> None:
        with self._lock:
            self.size += size - self._entries.pop(key, (value, 0))[1]
            self._entries[key] = value, size
            while self.size > self._max_size and len(self._entries) > 1:
                self.size -= self._entries.popitem(last=False)[1][1]
