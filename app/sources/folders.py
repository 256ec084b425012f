"""The cache folder, and atomic file writes."""

import os
import shutil
import tempfile
from contextlib import suppress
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


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file durably. After a crash it holds either the old content or the new."""
    descriptor, temporary = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    sync(path.parent)


def sync(*paths: Path) -> None:
    """Wait until these files or folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
