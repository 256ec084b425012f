"""Keeps room on the disk under `state_dir` for the changes that must work when it is full."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

RESERVE_FILE = "disk.reserve"
_RESERVE_BYTES, _WARNING_BYTES = 16 * 2**20, 2**30


class DiskSpace:
    """The free space under a folder.

    Uploads and batches leave `reserve_bytes` free. Another program can still fill the disk, so a file holds
    as much again, and is deleted for the time of an urgent write.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._reserve = folder, folder / RESERVE_FILE

    @property
    def reserve_bytes(self) -> int:
        total, _ = self._measure()
        return min(_RESERVE_BYTES, total // 16)

    def has_room(self, size: int) -> bool:
        _, free = self._measure()
        return free - size >= self.reserve_bytes

    def check_room(self, size: int) -> None:
        """Raise as a full disk would, unless `size` more bytes leave the reserve free."""
        if not self.has_room(size):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def warning(self) -> str | None:
        total, free = self._measure()
        if free >= min(_WARNING_BYTES, total // 5):
            return None
        return (
            f"The disk under {self._folder} is full or nearly so. Without room, uploads and pushes are "
            "refused, and batches wait. Delete files, prune versions or cancel batches."
        )

    def fill_reserve(self) -> None:
        """Give the reserve's file its size, or as much of that as is free."""
        with suppress(OSError):
            held = self._reserve.stat().st_size if self._reserve.exists() else 0
            if (missing := min(self.reserve_bytes - held, self._measure()[1])) > 0:
                self._reserve.touch(mode=0o600)
                with self._reserve.open("ab") as file:
                    file.write(os.urandom(missing))  # a file system that compresses would store no zeros

    @contextmanager
    def lend_reserve(self) -> Iterator[None]:
        """Free the reserve's file for the block, if the disk is full."""
        if is_needed := not self.has_room(0):
            self._reserve.unlink(missing_ok=True)
        try:
            yield
        finally:
            if is_needed:
                self.fill_reserve()

    def _measure(self) -> tuple[int, int]:
        """Return the disk's total and free bytes. One that does not tell counts as endless."""
        with suppress(OSError):
            if (disk := os.statvfs(self._folder)).f_blocks:
                has_inodes = disk.f_favail > 0 or not disk.f_files
                return disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize * has_inodes
        return sys.maxsize, sys.maxsize
