"""Passes a backup from storage to a client."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from app.admin.service import AdminService
from app.errors import RoundhouseError


class Backups(AdminService):
    """Takes backups of the saved state."""

    @asynccontextmanager
    async def take(self) -> AsyncIterator[AsyncIterator[bytes]]:
        """Begin a backup and yield its pieces. If it cannot begin, this raises before any is sent."""
        backup, store = uuid.uuid4().hex, self._gateway.storage.backups

        async def pieces(piece: bytes) -> AsyncIterator[bytes]:
            while piece:
                yield piece
                piece = await store.read(backup, False)

        try:
            yield pieces(await store.read(backup, True))
        finally:
            with suppress(RoundhouseError):  # if this fails, storage's sweep discards it later
                await asyncio.shield(store.discard(backup))
