"""Freezes the saved state at one moment, in a folder of its own, while the server goes on changing it."""

import os
import shutil
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from app.registry.database import Database
from app.registry.saved_state import SavedState
from app.registry.state_dir import JSON_FILES, foreign_names
from app.sources.pushed import list_files


@dataclass(frozen=True)
class StateSnapshot:
    """A copy of the database, and hard links to the files that it refers to."""

    folder: Path
    sizes: dict[str, int]  # by path in `folder`; a batch's results may have grown since
    versions: dict[str, str]  # the digest of each pushed version, by `NAME@N`
    uploaded: list[str]  # the ids of the Files API's files
    left_out: list[str]  # the entries of `state_dir` that the server did not make


def take_snapshot(database: Database, folder: Path) -> StateSnapshot:
    """Fill a new folder on the same disk. Writers wait only for the database's copy and for the links.

    A file is stored before the database refers to it, and deleted only once that has stopped. So while
    nothing can be committed, every file that the database refers to is there.
    """
    source, copy = database.folder, Database(folder)
    with database.write_errors():
        folder.mkdir(mode=0o700, parents=True)
        with database.write_lock():
            if database.path.exists():
                database.space.check_room(database.path.stat().st_size)
                with closing(sqlite3.connect(database.path)) as connection:
                    connection.execute("VACUUM INTO ?", (str(copy.path),))  # it copies no deleted row
            for name in JSON_FILES:
                _link(source / name, folder / name)
            with copy.read() as connection:
                saved = SavedState.read(copy, connection)
                uploaded = [
                    each for [each] in connection.execute("SELECT id FROM files WHERE owner NOT NULL")
                ]
            pushed = (path for digest in saved.digests for path in list_files(source / "versions" / digest))
            for path in (*pushed, *source.glob("files/file-*")):
                _link(path, folder / path.relative_to(source))
            sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in list_files(folder)}
        versions = {
            f"{name}@{number}": version.digest
            for name, history in saved.histories.items()
            for number, version in history.versions.items()
        }
        return StateSnapshot(folder, sizes, versions, uploaded, foreign_names(source))


def _link(source: Path, target: Path) -> None:
    """Keep a file's content from being deleted. One that is already missing is reported with the backup."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        try:
            os.link(source.resolve(), target)
        except OSError:  # the file is on another disk, or this one has no hard links
            shutil.copyfile(source, target)
