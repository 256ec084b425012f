"""KV blocks as files, in a folder of bounded size that any number of processes may share.

A file's modification time is its priority, and the lowest is evicted first. Readers take no lock, as a file
is renamed into place whole. Writers lock the ledger, a file that holds the total size of the block files.
"""

import fcntl
import hashlib
import math
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from app.sources.caches import checksum

Payload = NDArray[np.uint8]

MAGIC = b"RHKV"
VERSION = 1  # increase it if the file format changes, or the KV that the same weights and tokens give
LEDGER_FILE, TEMP_FILE = "roundhouse-kv.ledger", "roundhouse-kv.tmp"

_IDENTITY = struct.Struct("<4sI32s32s")  # magic, version, hash of the layout, block hash
_CHECKSUM = struct.Struct("<I")
_HEADER_SIZE = _IDENTITY.size + _CHECKSUM.size
_FILE_NAME = re.compile(r"[0-9a-f]{64}\.rhkv")
_EVICTION_TARGET = 0.9  # of the size limit, so that the folder is not listed for every write


class CorruptBlockFile(Exception):
    """The error for a file whose size, header or checksum is not that of the block it is named for."""


class BlockFiles:
    """A folder with one file for each block, found by the block's hash.

    `layout` describes a payload's bytes. Files of other layouts are never read, but share the size limit.
    """

    def __init__(self, folder: Path, max_bytes: int, layout: str, payload_size: int) -> None:
        self.folder = folder
        self._max_bytes = max_bytes
        self._layout = hashlib.sha256(layout.encode()).digest()
        self._payload_size = payload_size

    def path(self, block_hash: bytes) -> Path:
        return self.folder / f"{hashlib.sha256(self._identity(block_hash)).hexdigest()}.rhkv"

    def read(self, block_hash: bytes) -> Payload:
        """Return a block's payload. Raises `OSError` or `CorruptBlockFile` if it cannot."""
        payload = np.empty(self._payload_size, np.uint8)
        with open(self.path(block_hash), "rb", buffering=0, opener=_open_privately) as file:
            header, size = file.read(_HEADER_SIZE), file.readinto(payload.data)
            if size != len(payload) or file.read(1) or header != self._header(block_hash, payload):
                raise CorruptBlockFile(file.name)
        return payload

    def write(self, block_hash: bytes, payload: Payload, priority: int) -> bool:
        """Store a block and return True. False if only files of a higher priority could make room."""
        path, temp_path = self.path(block_hash), self.folder / TEMP_FILE
        header, size = self._header(block_hash, payload), _HEADER_SIZE + len(payload)
        with self._write_lock() as ledger:
            used = _read_ledger(ledger)
            if used is None or used + size > self._max_bytes:
                used = self._make_room(size, priority)
            fits = used + size <= self._max_bytes
            _write_ledger(ledger, used + size * fits)  # beforehand, so that a kill can only overstate it
            if not fits:
                return False
            with open(temp_path, "xb", opener=_open_privately) as file:
                file.write(header)
                file.write(payload.data)
            with suppress(FileNotFoundError):
                priority = max(priority, path.lstat().st_mtime_ns)
            os.utime(temp_path, ns=(priority, priority))
            temp_path.replace(path)  # without fsync: the checksum detects a write cut short by a crash
        return True

    def touch(self, block_hash: bytes, priority: int) -> bool:
        """Raise a block's priority to at least this, and return whether it has a file."""
        path = self.path(block_hash)
        try:
            current = path.lstat().st_mtime_ns
        except OSError:
            return False
        if current < priority:
            with suppress(OSError):  # a folder that is read-only can still be restored from
                os.utime(path, ns=(priority, priority), follow_symlinks=False)
        return True

    def clean_up(self) -> None:
        """Recount the folder's size, and remove what a killed writer or a higher size limit left behind."""
        with self._write_lock() as ledger:
            _write_ledger(ledger, self._make_room(0, priority=math.inf))

    def _identity(self, block_hash: bytes) -> bytes:
        return _IDENTITY.pack(MAGIC, VERSION, self._layout, block_hash)

    def _header(self, block_hash: bytes, payload: Payload) -> bytes:
        return self._identity(block_hash) + _CHECKSUM.pack(checksum(payload.data))

    @contextmanager
    def _write_lock(self) -> Iterator[int]:
        """Lock out other writers, and yield the ledger's descriptor. The lock ends if the process dies."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # each time, as users may delete it
        temp_path = self.folder / TEMP_FILE
        ledger = _open_privately(self.folder / LEDGER_FILE, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            temp_path.unlink(missing_ok=True)  # a killed writer's
            try:
                yield ledger
            finally:
                temp_path.unlink(missing_ok=True)  # a failed write's
        finally:
            os.close(ledger)

    def _make_room(self, size: int, priority: float) -> int:
        """Evict files below `priority` if `size` more bytes do not fit, and return the bytes still in use."""
        files = sorted(self._list_files())
        used = sum(length for _, length, _ in files)
        if used + size > self._max_bytes:
            for other_priority, length, name in files:
                if used + size <= _EVICTION_TARGET * self._max_bytes or other_priority >= priority:
                    break
                (self.folder / name).unlink(missing_ok=True)
                used -= length
        return used

    def _list_files(self) -> Iterator[tuple[int, int, str]]:
        """Yield the priority, size and name of each block file."""
        with os.scandir(self.folder) as entries:
            for entry in entries:
                if _FILE_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        status = entry.stat()
                        yield status.st_mtime_ns, status.st_size, entry.name


def _open_privately(path: str | Path, flags: int) -> int:
    """Open a file with owner-only permissions, without following a symlink or blocking on a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _read_ledger(ledger: int) -> int | None:
    digits = os.pread(ledger, 20, 0)
    return int(digits) if digits.isdigit() else None


def _write_ledger(ledger: int, num_bytes: int) -> None:
    os.pwrite(ledger, b"%020d" % num_bytes, 0)
