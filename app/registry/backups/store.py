"""Takes backups, and hands them out in pieces."""

import threading
import time
import uuid
from collections.abc import Generator
from dataclasses import dataclass, field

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


@dataclass
class _Download:
    chunks: Generator[bytes, None, None]
    read_at: float = field(default_factory=time.monotonic)
    lock: threading.Lock = field(default_factory=threading.Lock)  # its client may leave during a read


class BackupStore:
    """Holds the backups that clients are downloading."""

    def __init__(self, database: Database) -> None:
        self._database, self._downloads = database, dict[str, _Download]()

    def read(self, backup: str, is_first: bool) -> bytes:
        """Return the next piece of a backup, which is empty at its end. The caller chooses its id."""
        if is_first:
            self._downloads[backup] = _Download(backup_chunks(self._database))
        if (download := self._downloads.get(backup)) is None:
            raise ModelUnavailable("The backup was cut short by a restart or a long pause. Try again.")
        with download.lock:
            download.read_at = time.monotonic()
            return next(download.chunks, b"")

    def discard(self, backup: str) -> None:
        if download := self._downloads.pop(backup, None):
            with download.lock:
                download.chunks.close()

    def sweep(self) -> None:
        """Discard the backups that nobody reads any more."""
        for backup, download in list(self._downloads.items()):
            if not download.lock.locked() and time.monotonic() - download.read_at > _ABANDONED_AFTER_S:
                self.discard(backup)
