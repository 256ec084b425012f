"""Collects usage, captures and requests' records in memory, so that no request waits for the database."""

import asyncio
import time
import uuid
from collections import deque

from app.registry.captures import Capture, in_batches
from app.registry.keys import Caller
from app.registry.request_record import MAX_RECENT, Summary
from app.registry.state import RegistryClient
from app.registry.usage import Usage, UsageKey

_MAX_UNSAVED_CAPTURES, _MAX_UNSAVED_BYTES = 16_384, 256 * 2**20  # beyond these, the oldest are dropped


class RecordBuffer:
    """One ingress replica's records that are not saved yet. Saving is idempotent."""

    def __init__(self, registry: RegistryClient) -> None:
        self._registry, self._id = registry, uuid.uuid4().hex
        self._totals: dict[UsageKey, Usage] = {}
        self._unsaved: dict[UsageKey, Usage] = {}
        self._captures: dict[str, Capture] = {}  # by id, oldest first
        self._capture_bytes = 0
        self._requests = deque[tuple[str, Summary]](maxlen=MAX_RECENT)
        self._saving = asyncio.Lock()

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved or self._captures)

    @property
    def unsaved_usage(self) -> dict[UsageKey, Usage]:
        return dict(self._unsaved)

    def add_usage(self, caller: Caller, model: str, usage: Usage) -> None:
        key = time.strftime("%Y-%m-%d", time.gmtime()), caller.name, model, self._id
        self._totals[key] = self._unsaved[key] = self._totals.get(key, Usage()) + usage

    def add_request(self, caller: Caller, summary: Summary) -> None:
        self._requests.append((caller.id, summary))

    def add_capture(self, capture: Capture) -> None:
        if capture.limits.is_exceeded(1, capture.bytes):  # it would push out all of its key's others
            return
        self._captures[capture.id] = capture
        self._capture_bytes += capture.bytes
        while self._capture_bytes > _MAX_UNSAVED_BYTES or len(self._captures) > _MAX_UNSAVED_CAPTURES:
            self._forget(next(iter(self._captures)))

    def _forget(self, capture_id: str) -> None:
        if capture := self._captures.pop(capture_id, None):
            self._capture_bytes -= capture.bytes

    async def save(self) -> None:
        """Send the records to the registry. If that fails, they are kept for the next time."""
        async with self._saving:
            if requests := list(self._requests):
                self._requests.clear()  # the log has them too, so they are sent only once
                await self._registry.storage.requests.add(requests)
            if totals := self.unsaved_usage:
                await self._registry.storage.usage.save(totals)
                self._unsaved = {key: now for key, now in self._unsaved.items() if now != totals.get(key)}
            for captures in in_batches(list(self._captures.values()), lambda capture: capture.bytes):
                await self._registry.storage.captures.save(captures)
                for capture in captures:
                    self._forget(capture.id)
