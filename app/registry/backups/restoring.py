"""Restores a backup into a `state_dir` that no server is using. It deletes nothing."""

import os
import socket
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from app.errors import ConfigError, LoadError
from app.registry.backups.archive import BackupManifest, read_archive
from app.registry.database import Database
from app.registry.saved_state import SavedState
from app.registry.state_dir import JOURNAL, RESTORING, SAVED, StateDirLock
from app.sources.folders import scratch_path, sync


class Restored(NamedTuple):
    """What `restore_backup` did."""

    manifest: BackupManifest
    num_keys: int  # of teams, that are not revoked in the backup
    set_aside: Path | None  # the folder that now holds the state that was there before


def restore_backup(backup: Path, folder: Path, may_replace: bool) -> Restored:
    """Unpack and check a backup, and only then put it in the place of any state in `folder`."""
    holder = f"a restore on {socket.gethostname()}:{os.getpid()}"
    try:
        with closing(StateDirLock(folder, holder, is_restoring=True)), scratch_path(folder) as staging:
            present = [folder / name for name in (*SAVED, JOURNAL) if _has_content(folder / name)]
            if present and not may_replace:
                raise ConfigError(
                    f"{folder} already holds a server's state. Restore into another folder with --state-dir, "
                    "or add --replace to move that state aside."
                )
            manifest = read_archive(backup, into=staging)
            with (database := Database(staging)).read() as connection:  # a later release's state is refused
                keys = SavedState.read(database, connection).keys.values()
            set_aside = _swap(folder, present, staging)
    except OSError as error:
        raise LoadError(f"Cannot restore into {folder}: {error.strerror}.") from None
    return Restored(manifest, sum(key.revoked is None for key in keys), set_aside)


def _has_content(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() and not path.is_symlink() else os.path.lexists(path)


def _swap(folder: Path, present: list[Path], staging: Path) -> Path | None:
    """Move the old state out and the new in. If that is cut short, a marker keeps servers off the mixture."""
    (marker := folder / RESTORING).touch()
    sync(folder)
    aside = None
    if present:
        aside = Path(tempfile.mkdtemp(prefix=time.strftime("replaced-%Y-%m-%d-"), dir=folder))
        for path in present:
            path.rename(aside / path.name)
        sync(aside)
    for name in SAVED:
        if (staging / name).exists():
            (staging / name).rename(folder / name)
    sync(folder)
    marker.unlink()
    sync(folder)
    return aside
