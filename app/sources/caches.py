"""The entries of the caches. Those unused for longest are deleted, to keep each cache within its size.

No entry is synced to the disk, because its checksum reveals a write that a crash cut short.
"""

import fcntl
import os
import re
import shutil
import stat
import tempfile
import time
import zlib
from contextlib import suppress
from pathlib import Path

from app.errors import ConfigError
from app.sources.folders import cache_folder, cache_warning, staged

LIMITS_GB = {"weights": 50, "gguf": 20, "pushed": 10, "onnx": 5, "encoders": 1, "kernels": 1, "digests": 0.02}
MAX_IDLE_S = 30 * 86400
_RECENT_S = 600  # an entry used this recently may still be being read or written
_ABANDONED_AFTER_S = 86400
_TRIM_PERIOD_S = 60
# Whatever has another name is the user's, and is left alone.
_ENTRY = re.compile(r"[0-9a-f]{32}(-?[0-9a-f]{32})?")
_UNFINISHED = re.compile(r"unfinished-\w{8}")

_locks: dict[Path, int] = {}  # the descriptors that hold entries for as long as this process runs
_next_trims: dict[Path, float] = {}


def cache_entry(purpose: str, name: str) -> Path:
    """Return the path of an entry, which is named by a hash, and mark it as used. A new one makes room."""
    path = cache_folder(purpose) / name
    with suppress(OSError):
        os.utime(path)
    if not path.exists() and time.monotonic() >= _next_trims.get(path.parent, 0):
        _next_trims[path.parent] = time.monotonic() + _TRIM_PERIOD_S
        trim(purpose)
    if purpose == "gguf" and not path.exists() and cache_warning():  # no model loads without this entry
        return (_temporary_folder() or path.parent) / name
    return path


def checksum(data: bytes | memoryview, description: bytes = b"") -> int:
    """Return the CRC-32 of cached data, and of any description that is needed to read it."""
    return zlib.crc32(data, zlib.crc32(description))


def save_entry(path: Path, content: bytes) -> None:
    """Write a small entry, followed by its checksum. A cache that cannot be written only costs time."""
    with suppress(OSError), staged(path) as staging:
        staging.write_bytes(content + checksum(content).to_bytes(4))


def load_entry(path: Path) -> bytes:
    """Return what `save_entry` wrote, or no bytes if the entry is missing or damaged."""
    with suppress(OSError):
        stored = path.read_bytes()
        if checksum(content := stored[:-4]).to_bytes(4) == stored[-4:]:
            return content
    return b""


def _temporary_folder() -> Path | None:
    """Return this user's folder among the system's temporary files, unless someone else has its name."""
    folder = Path(tempfile.gettempdir(), f"roundhouse-gguf-{os.geteuid()}")
    with suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077:
            return folder
    return None


def hold(folder: Path) -> Path:
    """Create an entry's folder if need be, and keep it from being deleted until this process ends."""
    with suppress(OSError):  # where a cache cannot be written or locked, nothing is deleted from it either
        folder.mkdir(exist_ok=True)
        if folder not in _locks:
            _locks[folder] = os.open(folder, os.O_RDONLY)
            fcntl.flock(_locks[folder], fcntl.LOCK_SH)
    return folder


def trim(purpose: str) -> None:
    """Delete the entries of one cache that are too old, or beyond its size. The newest may be of any size."""
    room, entries = _limit_gb(purpose) * 2**30, []
    with suppress(OSError):
        for path in list(cache_folder(purpose).iterdir()):
            with suppress(OSError):  # another process may be trimming too
                if _UNFINISHED.fullmatch(path.name) and _idle_s(path) > _ABANDONED_AFTER_S:
                    _remove(path)
                elif _ENTRY.fullmatch(path.name):
                    if _is_held(path):
                        os.utime(path)
                    entries.append((_idle_s(path), _size(path), path))
    for place, (idle_s, size, path) in enumerate(sorted(entries)):
        if idle_s > MAX_IDLE_S or (size > room and place and idle_s > _RECENT_S):
            delete_entry(path)
        else:
            room -= size


def delete_entry(path: Path) -> None:
    """Delete a file or a folder. It is renamed first, so that no reader finds a part of it."""
    with suppress(OSError):
        _remove(path.rename(path.with_name(f"unfinished-{os.urandom(4).hex()}")))


def _limit_gb(purpose: str) -> float:
    try:
        return float(os.environ.get("ROUNDHOUSE_CACHE_GB") or LIMITS_GB[purpose])
    except ValueError:
        raise ConfigError("ROUNDHOUSE_CACHE_GB must be a number.") from None


def _is_held(path: Path) -> bool:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return path.is_dir()  # a folder also counts as held if the file system has no locks
    finally:
        os.close(descriptor)
    return False


def _idle_s(path: Path) -> float:
    return time.time() - path.lstat().st_mtime


def _size(path: Path) -> int:
    return sum(512 * each.lstat().st_blocks for each in (path, *path.rglob("*")))


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
