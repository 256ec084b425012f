"""The files of OpenAI's Files API: batches' inputs and results. Their content is in `state_dir/files`."""

import os
import sqlite3
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from app.errors import NotFound, RequestTooLarge
from app.registry.database import Database, cursor_position
from app.registry.uploads import UploadStore

CHUNK_BYTES = 2**20
_KEEP_PLACE_S = 86400  # a deleted file's row stays so long, without an owner, so that listings can pass it
_COLUMNS = "id, filename, purpose, bytes, created_at, expires_at"
_VISIBLE = "owner = coalesce(:owner, owner) AND (expires_at IS NULL OR expires_at > :now)"


@dataclass(frozen=True)
class StoredFile:
    """A file's description, in the fields of OpenAI's."""

    id: str
    filename: str
    purpose: str
    bytes: int
    created_at: int
    expires_at: int | None


class FileStore:
    """Holds files for the caller who made them, which is their `owner`. None stands for any owner."""

    def __init__(self, database: Database, uploads: UploadStore, max_mib: float) -> None:
        self._database, self._uploads, self.max_mib = database, uploads, max_mib
        self.folder = database.folder / "files"
        self._arriving: dict[Path, tuple[str, int]] = {}  # the owner and the size of each upload under way
        self._lock = threading.Lock()

    def write_upload(self, owner: str, upload: str, offset: int, chunk: bytes) -> None:
        """Write a chunk of an upload, unless that takes the owner's files and uploads over their limit."""
        with self._lock:
            self._arriving = {path: held for path, held in self._arriving.items() if path.exists()}
            arriving = self._arriving | {self._uploads.path_of(upload, 0): (owner, offset + len(chunk))}
            with self._database.read() as connection:
                self._check_room(
                    connection, owner, sum(n for whose, n in arriving.values() if whose == owner)
                )
            self._uploads.write(upload, 0, offset, chunk)
            self._arriving = arriving

    def add_upload(
        self, owner: str, upload: str, filename: str, purpose: str, ttl_s: int | None
    ) -> StoredFile:
        content = self._uploads.path_of(upload, 0)
        with self._database.write_errors():
            with content.open("rb") as file:
                os.fsync(file.fileno())
            with self._database.write() as connection:
                self._check_room(connection, owner, content.stat().st_size)
                self.folder.mkdir(exist_ok=True)
                stored = content.rename(self.folder / f"file-{uuid.uuid4().hex}")
                return self.add(connection, owner, stored, filename, purpose, ttl_s)

    def add(
        self,
        connection: sqlite3.Connection,
        owner: str,
        content: Path,
        filename: str,
        purpose: str,
        ttl_s: int | None,
    ) -> StoredFile:
        """Record `content`, which is in `folder` under its id, as a part of the caller's transaction."""
        now, size = int(time.time()), content.stat().st_size
        file = StoredFile(content.name, filename, purpose, size, now, ttl_s and now + ttl_s)
        connection.execute(
            f"""INSERT INTO files (owner, {_COLUMNS})
            VALUES (:owner, :id, :filename, :purpose, :bytes, :created_at, :expires_at)""",
            asdict(file) | {"owner": owner},
        )
        return file

    def check_room(self, owner: str) -> None:
        """Raise if the owner's files are over their limit. A batch's results may take them there."""
        with self._database.read() as connection:
            self._check_room(connection, owner, 0)

    def get(self, owner: str | None, file_id: str) -> StoredFile:
        with self._database.read() as connection:
            row = connection.execute(
                f"SELECT {_COLUMNS} FROM files WHERE id = :id AND {_VISIBLE}",
                {"id": file_id, "owner": owner, "now": time.time()},
            ).fetchone()
        if row is None:
            raise NotFound(f"There is no file {file_id[:100]!r}.")
        return StoredFile(**row)

    def page(
        self, owner: str | None, purpose: str | None, after: str | None, limit: int, ascending: bool
    ) -> list[StoredFile]:
        """Return the files that follow the one with the id `after`, by their age."""
        comparison, order = (">", "ASC") if ascending else ("<", "DESC")
        with self._database.read() as connection:
            start = cursor_position(connection, "files", after, "after")
            rows = connection.execute(
                f"""SELECT {_COLUMNS} FROM files
                WHERE {_VISIBLE} AND purpose = coalesce(:purpose, purpose)
                    AND (:start IS NULL OR position {comparison} :start)
                ORDER BY position {order} LIMIT :limit""",
                {"owner": owner, "now": time.time(), "purpose": purpose, "start": start, "limit": limit},
            )
            return [StoredFile(**row) for row in rows]

    def read(self, file: StoredFile, offset: int) -> bytes:
        try:
            with (self.folder / file.id).open("rb") as content:
                content.seek(offset)
                return content.read(CHUNK_BYTES)
        except OSError as error:
            raise NotFound(f"The content of {file.id} cannot be read: {error.strerror}.") from error

    def delete(self, owner: str | None, file_id: str) -> None:
        self._delete_where("id = ?", self.get(owner, file_id).id)

    def sweep(self) -> None:
        """Delete the files that have expired."""
        condition, now = "expires_at <= ?", time.time()
        with self._database.read() as connection:  # a write would create the database
            is_due = connection.execute(f"SELECT 1 FROM files WHERE {condition}", (now,)).fetchone()
        if is_due:
            self._delete_where(condition, now)

    def _delete_where(self, condition: str, value: object) -> None:
        with self._database.write(is_urgent=True) as connection:
            ids = [
                row["id"] for row in connection.execute(f"SELECT id FROM files WHERE {condition}", (value,))
            ]
            connection.execute(f"DELETE FROM files WHERE owner IS NULL AND {condition}", (value,))
            connection.execute(
                f"UPDATE files SET owner = NULL, filename = NULL, expires_at = ? WHERE {condition}",
                (int(time.time()) + _KEEP_PLACE_S, value),
            )
        for file_id in ids:
            self.delete_content_if_unused(file_id)

    def delete_content_if_unused(self, file_id: str) -> None:
        """Free the space of a deleted file, unless a batch has yet to read it."""
        with self._database.read() as connection:
            is_used = connection.execute(
                """SELECT 1 FROM files WHERE id = :id AND owner IS NOT NULL UNION SELECT 1 FROM batches
                WHERE status IN ('validating', 'cancelling') AND json_extract(batch, '$.input_file_id') = :id
                    AND json_extract(batch, '$.lines_read') IS NOT NULL""",
                {"id": file_id},
            ).fetchone()
        if not is_used:
            with suppress(OSError):
                (self.folder / file_id).unlink()

    def missing(self) -> list[str]:
        """Return the ids of the files whose content is not on the disk."""
        with self._database.read() as connection:
            rows = connection.execute("SELECT id FROM files WHERE owner IS NOT NULL ORDER BY position")
            return [each for [each] in rows if not os.path.isfile(self.folder / each)]  # noqa: PTH113

    def has_room(self, connection: sqlite3.Connection, owner: str, size: int) -> bool:
        """Return whether `size` more bytes are within the owner's limit."""
        [used] = connection.execute(
            f"SELECT total(bytes) FROM files WHERE {_VISIBLE}", {"owner": owner, "now": time.time()}
        ).fetchone()
        return bool(used + size <= self.max_mib * 2**20)

    def _check_room(self, connection: sqlite3.Connection, owner: str, size: int) -> None:
        if not self.has_room(connection, owner, size):
            raise RequestTooLarge(
                f"This key's files would be over the limit of {self.max_mib:g} MiB (`max_files_mib`). "
                "Delete some first."
            )
