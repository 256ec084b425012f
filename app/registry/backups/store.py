"""Takes backups, and hands them out in pieces."""

import time
import uuid
from collections.abc import Generator
from contextlib import suppress

from app.errors import ModelUnavailable
from app.registry.backups.archive import archive_chunks
from app.registry.backups.snapshot import take_snapshot
from app.registry.database import Database
from app.registry.uploads import UploadStore

_ABANDONED_AFTER_S = 600


def backup_chunks(database: Database) -> Generator[bytes, None, None]:
    """Yield a backup in pieces. Its snapshot lies among the uploads, whose sweep cleans up after a crash."""
    uploads, name = UploadStore(database, max_mib=0), uuid.uuid4().hex
    try:
        snapshot = take_snapshot(database, uploads.folder_of(name))
        for chunk in archive_chunks(snapshot):
            snapshot.folder.touch()  # the sweep spares what is recent
            yield chunk
    except OSError as error:
        raise ModelUnavailable(
            f"Cannot read {error.filename or database.folder}: {error.strerror}."
        ) from error
    finally:
        uploads.discard(name)


class BackupStore:
    """Holds the backups that clients are downloading."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._open: dict[str, tuple[Generator[bytes, None, None], float]] = {}  # with their last reads' times

    def read(self, backup: str, is_first: bool) -> bytes:
        """Return the next piece of a backup, which is empty at its end. The caller chooses its id."""
        if is_first:
            chunks = backup_chunks(self._database)
        elif held := self._open.pop(backup, None):
            chunks, _ = held
        else:
            raise ModelUnavailable("The backup was cut short by a restart or a long pause. Try again.")
        if chunk := next(chunks, b""):
            self._open[backup] = chunks, time.monotonic()
        return chunk

    def discard(self, backup: str) -> None:
        with suppress(KeyError):
            self._open.pop(backup)[0].close()

    def sweep(self) -> None:
        """Discard the backups that nobody reads any more."""
        for backup, (_, read_at) in list(self._open.items()):
            if time.monotonic() - read_at > _ABANDONED_AFTER_S:
                self.discard(backup)
