"""The cache folder, and the atomic publishing of files and folders."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

_FULL_BYTES = 64 * 2**20


def cache_folder(purpose: str) -> Path:
    """Return a folder for files that are slow to make and safe to delete. It may not be writable."""
    root = Path(os.environ.get("ROUNDHOUSE_CACHE") or platformdirs.user_cache_dir("roundhouse"))
    for folder in (root, root / purpose):  # they hold users' weights, and pickles that the server loads
        with suppress(OSError):  # a cache that cannot be written only costs time
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def cache_warning() -> str | None:
    """Return a warning if nothing more can be saved in the cache."""
    root = cache_folder("")
    if os.access(root, os.W_OK) and shutil.disk_usage(root).free >= _FULL_BYTES:
        return None
    return (
        f"The cache folder {root} is full or cannot be written, so starts are slower and may take more "
        "memory. Make room there, or set ROUNDHOUSE_CACHE."
    )


@contextmanager
def scratch_path(folder: Path) -> Iterator[Path]:
    """Yield an unused path under `folder`. Whatever is left there at the end is deleted."""
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder) as scratch:
        yield Path(scratch, "new")


def publish(staging: Path, path: Path) -> None:
    """Move a finished file or folder to `path`. A file replaces the old one, and a folder yields to it."""
    try:
        staging.replace(path)
    except OSError:
        if not (staging.is_dir() and path.is_dir()):  # otherwise another process got there first
            raise


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a path at which to write a file or a folder, and publish that as `path` if the block succeeds."""
    with scratch_path(path.parent) as staging:
        yield staging
        publish(staging, path)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file durably. After a crash it holds either the old content or the new."""
    with staged(path) as staging:
        staging.touch(0o600)
        staging.write_bytes(content)
        sync(staging)
    sync(path.parent)


def sync(*paths: Path) -> None:
    """Wait until these files or folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
