"""KV blocks as files, in a folder of bounded size that any number of processes may share.

A file's modification time is its rank: the lowest goes first. Readers take no lock, as a file appears whole
or not at all. Writers take turns, by a lock on a ledger that says how many bytes the files take.
"""

import fcntl
import hashlib
import os
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Payload = NDArray[np.uint8]

MAGIC = b"RHKV"
VERSION = 1  # raise it when the files change, or the KV that the same weights give for the same tokens
LEDGER, UNFINISHED = "roundhouse-kv.ledger", "roundhouse-kv.tmp"

_LABEL = struct.Struct("<4sI32s32s")  # magic, version, layout, key
_CHECKSUM = struct.Struct("<I")
_HEADER_SIZE = _LABEL.size + _CHECKSUM.size
_NAME = re.compile(r"[0-9a-f]{64}\.rhkv")
_AFTER_EVICTION = 0.9  # of the limit, so that the folder is not listed for every write


class DamagedFile(Exception):
    """What lies under a block's name is not that block."""


class BlockFiles:
    """`layout` describes a payload's bytes. Files of other layouts are never read, but share the limit."""

    def __init__(self, folder: Path, max_bytes: int, layout: str, payload_size: int) -> None:
        self.folder = folder
        self._max_bytes = max_bytes
        self._layout = hashlib.sha256(layout.encode()).digest()
        self._payload_size = payload_size

    def path(self, key: bytes) -> Path:
        return self.folder / f"{hashlib.sha256(self._label(key)).hexdigest()}.rhkv"

    def read(self, key: bytes) -> Payload:
        """Raises `OSError` if the file cannot be read, and `DamagedFile` if it must not be believed."""
        payload = np.empty(self._payload_size, np.uint8)
        with open(self.path(key), "rb", buffering=0, opener=_open_privately) as file:
            header, size = file.read(_HEADER_SIZE), file.readinto(payload.data)
            if size != len(payload) or file.read(1) or header != self._header(key, payload):
                raise DamagedFile(file.name)
        return payload

    def write(self, key: bytes, payload: Payload, rank: int) -> bool:
        """Store a block, unless only files that outrank it could make room."""
        path, unfinished = self.path(key), self.folder / UNFINISHED
        header, size = self._header(key, payload), _HEADER_SIZE + len(payload)
        with self._turn() as ledger:
            used = _read_count(ledger)
            if used is None or used + size > self._max_bytes:
                used = self._make_room(size, rank)
            fits = used + size <= self._max_bytes
            _write_count(ledger, used + size * fits)  # beforehand, so that a kill can only overstate it
            if not fits:
                return False
            with open(unfinished, "xb", opener=_open_privately) as file:
                file.write(header)
                file.write(payload.data)
            with suppress(FileNotFoundError):
                rank = max(rank, path.lstat().st_mtime_ns)
            os.utime(unfinished, ns=(rank, rank))
            unfinished.replace(path)  # without fsync: the checksum exposes what a power cut leaves
        return True

    def promote(self, key: bytes, rank: int) -> bool:
        """Raise a block's rank to at least this, and say whether it has a file."""
        path = self.path(key)
        try:
            current = path.lstat().st_mtime_ns
        except OSError:
            return False
        if current < rank:
            with suppress(OSError):  # a folder that is read-only can still be restored from
                os.utime(path, ns=(rank, rank), follow_symlinks=False)
        return True

    def tidy(self) -> None:
        """Count the files afresh, and remove what a killed writer or a higher limit left."""
        with self._turn() as ledger:
            _write_count(ledger, self._make_room(0, rank=None))

    def _label(self, key: bytes) -> bytes:
        return _LABEL.pack(MAGIC, VERSION, self._layout, key)

    def _header(self, key: bytes, payload: Payload) -> bytes:
        return self._label(key) + _CHECKSUM.pack(zlib.crc32(payload.data))

    @contextmanager
    def _turn(self) -> Iterator[int]:
        """Be the only writer, and get the ledger's descriptor. The system unlocks it if the process dies."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # each time: it is safe to delete
        unfinished = self.folder / UNFINISHED
        ledger = _open_privately(self.folder / LEDGER, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            unfinished.unlink(missing_ok=True)  # a killed writer's
            try:
                yield ledger
            finally:
                unfinished.unlink(missing_ok=True)  # a failed write's
        finally:
            os.close(ledger)

    def _make_room(self, size: int, rank: int | None) -> int:
        """If `size` more bytes do not fit, remove files below `rank`. Gives the bytes that are left."""
        files = sorted(self._listing())
        used = sum(length for _, length, _ in files)
        if used + size > self._max_bytes:
            for other, length, name in files:
                if used + size <= _AFTER_EVICTION * self._max_bytes or (rank is not None and other >= rank):
                    break
                (self.folder / name).unlink(missing_ok=True)
                used -= length
        return used

    def _listing(self) -> Iterator[tuple[int, int, str]]:
        """The rank, length and name of each block's file."""
        with os.scandir(self.folder) as entries:
            for entry in entries:
                if _NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        status = entry.stat()
                        yield status.st_mtime_ns, status.st_size, entry.name


def _open_privately(path: str | Path, flags: int) -> int:
    """Neither follow a link nor wait on a pipe that lies under one of our names."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _read_count(ledger: int) -> int | None:
    digits = os.pread(ledger, 20, 0)
    return int(digits) if digits.isdigit() else None


def _write_count(ledger: int, count: int) -> None:
    os.pwrite(ledger, b"%020d" % count, 0)
