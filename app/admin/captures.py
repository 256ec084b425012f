"""What the services for routers' decisions and for stored completions share."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import ClassVar

import pydantic_core

from app.admin.service import AdminService, Reply
from app.config import CaptureLimits
from app.errors import NotFound
from app.registry.captures import CaptureKind, CaptureQuery, StoredCapture
from app.registry.context import current_request
from app.registry.storage import CaptureClient

_ARRIVAL_WAITS_S = (0, 0.5, 1, 1)  # another ingress replica saves its captures every second
_EXPORT_PAGE = 500


class CaptureService(AdminService):
    """Reads and changes the captures of one kind."""

    kind: ClassVar[CaptureKind]

    async def _store(self) -> CaptureClient:
        """Return the store, once it has this ingress replica's captures."""
        await self._save_records()
        return self._registry.storage.captures

    async def _find(self, capture_id: str) -> StoredCapture:
        """Return one of the caller's captures. The admin finds anyone's."""
        store = await self._store()
        query = CaptureQuery(self.kind, current_request().caller.visible_owner, id=capture_id)
        for wait_s in _ARRIVAL_WAITS_S if self._view.ingress_replicas > 1 else (0,):
            await asyncio.sleep(wait_s)
            if found := (await store.page(query, 1))[0]:
                return found[0]
        message = f"There is no {self.kind} {capture_id[:100]!r}. It was not kept, or belongs to another key."
        raise NotFound(message, f"{self.kind}_id")

    async def _set_feedback(
        self, capture: StoredCapture, feedback: Reply | None, limits: CaptureLimits | None
    ) -> None:
        """The admin is not held to the limits."""
        is_admin = current_request().caller.is_admin
        await self._registry.storage.captures.set_feedback(capture.id, feedback, None if is_admin else limits)

    async def _clear(self, query: CaptureQuery) -> int:
        """Delete captures, and return how many. On a full disk, the first pass makes room for the unsaved."""
        return sum([await (await self._store()).delete(query) for _ in range(2)])

    async def _export(
        self, query: CaptureQuery, to_row: Callable[[StoredCapture], Reply | None]
    ) -> AsyncIterator[bytes]:
        """Return captures as a stream of JSON Lines, oldest first. The first page is read at once."""
        store = await self._store()

        async def lines(page: list[StoredCapture], has_more: bool) -> AsyncIterator[bytes]:
            while True:
                yield b"".join(pydantic_core.to_json(row) + b"\n" for row in map(to_row, page) if row)
                if not has_more:
                    return
                page, has_more = await store.page(query, _EXPORT_PAGE, page[-1].cursor, True)

        return lines(*await store.page(query, _EXPORT_PAGE, None, True))
