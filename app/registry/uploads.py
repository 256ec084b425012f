"""Holds the files of an upload on the registry's disk, while they arrive and until they are unpacked."""

import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from app.errors import InvalidRequest, LoadError
from app.registry.catalog import Version
from app.registry.database import Database
from app.registry.unpacking import unpack
from app.sources.encoder_adapters import kind_in
from app.sources.folders import sync
from app.sources.pushed import Kind, folder_digest, list_files

_ABANDONED_AFTER_S = 3600  # an ingress replica that died never discards its upload
_SUFFIX = ".roundhouse-upload"  # it tells an upload's folder from one of the user's


def unpacked_folder(database: Database, upload: str) -> Path:
    """Return the folder that `UploadStore.unpack` fills."""
    return database.folder / "uploads" / f"{upload}{_SUFFIX}" / "unpacked"


class UploadStore:
    """Takes uploads in chunks. The server chooses an upload's id and numbers its parts."""

    def __init__(self, database: Database, max_mib: float) -> None:
        self._database, self._folder = database, database.folder / "uploads"
        self._max_bytes = max_mib * 2**20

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

    def unpack(self, kind: Kind, upload: str, names: list[str]) -> Version:
        """Extract a version's files from an upload whose parts have these names."""
        parts = [(name, self.path_of(upload, part)) for part, name in enumerate(names)]
        folder = unpacked_folder(self._database, upload)
        with self._database.write_errors():
            try:
                unpack(kind, parts, folder, self._max_bytes, self._database.space.check_room)
            except LoadError as error:
                raise InvalidRequest(without_folder(error.message, folder.name), "files") from None
            files = list_files(folder)
            sync(*files, *{path.parent for path in files})
            size, role = (
                sum(file.stat().st_size for file in files),
                kind_in(folder) if kind == "adapter" else None,
            )
            return Version(folder_digest(folder), int(time.time()), size, kind=role)

    def discard(self, upload: str) -> None:
        """Delete what is left of an upload."""
        shutil.rmtree(self.folder_of(upload), ignore_errors=True)

    def sweep(self) -> None:
        """Delete the uploads that were abandoned."""
        with suppress(OSError):
            for folder in list(self._folder.glob(f"*{_SUFFIX}")):
                if time.time() - folder.stat().st_mtime > _ABANDONED_AFTER_S:
                    shutil.rmtree(folder)


def without_folder(message: str, name: str) -> str:
    """Rewrite an error about the folder `name`, whose path means nothing to the user who pushed it."""
    message = re.sub(rf"/\S*/{name}/", "", message)
    return re.sub(rf"/\S*/{name}", lambda found: "the upload" if found.start() else "The upload", message)
