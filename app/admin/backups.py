"""Passes a backup from storage to a client."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress

from app.admin.service import AdminService
from app.errors import RoundhouseError


class Backups(AdminService):
    """Takes backups of the saved state."""

    async def take(self) -> AsyncIterator[bytes]:
        """Begin a backup and return its pieces. If it cannot begin, this raises before any is sent."""
        backup = uuid.uuid4().hex
        return self._pieces(backup, await self._gateway.storage.backups.read(backup, True))

    async def _pieces(self, backup: str, piece: bytes) -> AsyncIterator[bytes]:
        store = self._gateway.storage.backups
        try:
            while piece:
                yield piece
                piece = await store.read(backup, False)
        finally:
            with suppress(RoundhouseError):  # if this fails, storage's sweep discards it later
                await asyncio.shield(store.discard(backup))
