"""Holds the files of an upload on the registry's disk, while they arrive and until they are unpacked."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from app.registry.database import Database

_ABANDONED_AFTER_S = 3600  # an ingress replica that died never discards its upload
_SUFFIX = ".roundhouse-upload"  # it tells an upload's folder from one of the user's


class UploadStore:
    """Takes uploads in chunks. The server chooses an upload's id and numbers its parts."""

    def __init__(self, database: Database) -> None:
        self._database, self._folder = database, database.folder / "uploads"

    def folder_of(self, upload: str) -> Path:
        return self._folder / f"{upload}{_SUFFIX}"

    def path_of(self, upload: str, part: int) -> Path:
        return self.folder_of(upload) / str(part)

    def write(self, upload: str, part: int, offset: int, chunk: bytes) -> None:
        path = self.path_of(upload, part)
        with self._database.write_errors():
            self._database.space.check_room(len(chunk))
            if not (part or offset):
                self._database.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("r+b" if offset else "wb") as file:
                file.seek(offset)
                file.write(chunk)
            os.utime(path.parent)

    def discard(self, upload: str) -> None:
        """Delete what is left of an upload."""
        shutil.rmtree(self.folder_of(upload), ignore_errors=True)

    def sweep(self) -> None:
        """Delete the uploads that were abandoned."""
        with suppress(OSError):
            for folder in list(self._folder.glob(f"*{_SUFFIX}")):
                if time.time() - folder.stat().st_mtime > _ABANDONED_AFTER_S:
                    shutil.rmtree(folder)
