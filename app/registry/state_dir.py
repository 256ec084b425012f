"""Finds a server's `state_dir`, makes it private, and keeps other servers out of it."""

import fcntl
import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from app.errors import LoadError
from app.registry.database import WRITE_LOCK
from app.registry.disk_space import RESERVE_FILE

logger = logging.getLogger("ray.serve")
# Processes that have the same value here count as one server, and so may use the same `state_dir`.
SERVER_ID = "ROUNDHOUSE_SERVER_ID"
_LOCK_FILE = "server.lock"
_FOLDERS = ("files", "uploads", "versions")
JSON_FILES = ("alias_figures.json", "registry.json")  # each is replaced whole, and never edited
SAVED = ("state.db", *JSON_FILES, "files", "versions")  # what a backup holds
JOURNAL = "state.db-journal"
RESTORING = "restore.unfinished"  # it exists while a restore moves files
_OURS = {*SAVED, *_FOLDERS, JOURNAL, RESERVE_FILE, RESTORING, WRITE_LOCK, _LOCK_FILE}


def data_folder() -> Path:
    """Return the folder that holds every default `state_dir`."""
    folder = os.environ.get("ROUNDHOUSE_DATA") or platformdirs.user_data_dir("roundhouse")
    return Path(folder).expanduser().absolute()


def default_state_dir(origin: str, application: str) -> Path:
    """Return the `state_dir` of an application that names none.

    `origin` is what the server was started from, such as the absolute path of its config file.
    """
    digest = hashlib.sha256(os.fsencode(origin)).hexdigest()[:8]
    return data_folder() / f"{Path(origin).stem[:50]}-{digest}" / application


def foreign_names(folder: Path) -> list[str]:
    """Return the names in a `state_dir` that are neither the server's nor those of its temporary files."""
    names = {path.name for path in folder.iterdir()} - _OURS
    return sorted(name for name in names if not name.startswith("unfinished-"))


def check_holds_state(folder: Path) -> None:
    """Raise unless a server has used this folder, and its state is whole."""
    if not any((folder / name).exists() for name in SAVED):
        raise LoadError(f"{folder} is no `state_dir`. A server prints its own as it starts.")
    _check_not_half_restored(folder)


class StateDirLock:
    """Holds a `state_dir` for one server, until it is closed or its process ends.

    The lock is shared, because a server's old and new registry can overlap. The file names that server.
    """

    def __init__(self, folder: Path, server: str, is_restoring: bool = False) -> None:
        self._descriptor: int | None = None
        if not is_restoring:
            _check_not_half_restored(folder)
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _make_private(folder)
            holder = self._acquire(folder / _LOCK_FILE, server)
        except OSError as error:  # the models can still be served, and each change reports its own failure
            self.close()
            if is_restoring:
                raise
            logger.warning("Cannot write to the `state_dir` %s: %s.", folder, error.strerror)
            return
        if holder != server:
            self.close()
            raise LoadError(
                f"Another server ({holder}) is using the state in {folder}. "
                "Stop it, or give this one a folder of its own with --state-dir or `args.state_dir`."
            )

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _acquire(self, path: Path, server: str) -> str:
        """Take the lock, and return the server that has it. That is `server` if no other had it before."""
        self._descriptor = descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.ftruncate(descriptor, os.pwrite(descriptor, server.encode(), 0))
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return os.pread(descriptor, 4096, 0).decode(errors="replace")


def _check_not_half_restored(folder: Path) -> None:
    if os.path.exists(folder / RESTORING):  # noqa: PTH110  (it never raises)
        raise LoadError(
            f"A restore into {folder} has not finished. Run `roundhouse restore` again, with --replace."
        )


def _make_private(folder: Path) -> None:
    """Close what the server stores to other users, and the folder too unless it also holds other things."""
    for name in _FOLDERS:
        (folder / name).mkdir(mode=0o700, exist_ok=True)
    present = {path.name for path in folder.iterdir()}
    ours = present & _OURS
    for path in (folder / name for name in ours):
        try:
            _close_to_others(path)
        except PermissionError:
            logger.warning("%s belongs to another user, so it cannot be made private.", path)
    if present == ours:
        with suppress(PermissionError):  # the root of a volume belongs to whoever mounted it
            _close_to_others(folder)


def _close_to_others(path: Path) -> None:
    with suppress(FileNotFoundError):  # the journal comes and goes
        if (mode := path.stat().st_mode) & 0o077:
            path.chmod(mode & ~0o077)
