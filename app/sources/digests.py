"""Hashes of content. A large file's is remembered, so a second start does not read it."""

import hashlib
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from app.sources.folders import cache_folder, write_atomically

_WORTH_REMEMBERING = 2**20  # bytes
# File times tick coarsely, so a file this young could change again and keep its stamp.
_SETTLED_NS = 2 * 10**9


def fingerprint(files: Iterable[Path], *settings: object) -> str:
    """A hash of the files' content, wherever they lie, and of any settings that change what they compute."""
    digest = hashlib.sha256(repr(settings).encode())
    for path in sorted(files):
        digest.update(_digest(path))
    return digest.hexdigest()[:32]


def stamp(status: os.stat_result) -> tuple[int, ...]:
    """It changes when the file does. Unlike the modification time, the change time cannot be set back."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size < _WORTH_REMEMBERING or time.time_ns() - status.st_ctime_ns < _SETTLED_NS:
            return hashlib.file_digest(file, "sha256").digest()
        name, label = hashlib.sha256(bytes(path.resolve())).hexdigest(), f"1 {stamp(status)} ".encode()
        with suppress(OSError):
            noted = (cache_folder("digests") / name).read_bytes()
            if noted[:-32] == label:
                return noted[-32:]
        digest = hashlib.file_digest(file, "sha256").digest()
    with suppress(OSError):  # a cache that cannot be written only costs time
        write_atomically(cache_folder("digests") / name, label + digest)
    return digest
