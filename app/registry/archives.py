"""Lists the files of an upload. An archive is first read to its end, where its checksums are."""

import errno
import lzma
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from app.errors import LoadError, RequestTooLarge

MAX_MEMBERS = 10_000
ARCHIVE_ERRORS = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, NotImplementedError, RuntimeError),  # zipfile's, for a cut, exotic or encrypted file
    *(ValueError, OverflowError, OSError),  # from names and offsets that make no sense, and gzip's and bz2's
)
_ZIP_ENTRY = b"PK\x01\x02"  # the start of each entry in a zip file's directory


@dataclass(frozen=True)
class Member:
    """One file of an upload."""

    name: str  # as the client gave it. A folder's is empty
    size: int
    open: Callable[[], Any] | None  # None for a link or a device


@contextmanager
def open_members(parts: list[tuple[str, Path]], max_bytes: float) -> Iterator[list[Member]]:
    """Yield the files of a lone archive, or else the parts. Damage becomes a LoadError, in the block too."""
    first = parts[0][1]
    try:
        if len(parts) == 1 and tarfile.is_tarfile(first):
            with tarfile.open(first) as tar:
                members = _within_limits((_tar_member(tar, entry) for entry in tar), max_bytes)
                _verify_tar_end(tar, max_bytes)
                yield members
        elif len(parts) == 1 and zipfile.is_zipfile(first):
            with zipfile.ZipFile(first) as archive:
                members = _within_limits(map(partial(_zip_member, archive), archive.infolist()), max_bytes)
                verify_zip(archive)
                yield members
        else:
            yield [Member(name, path.stat().st_size, partial(path.open, "rb")) for name, path in parts]
    except ARCHIVE_ERRORS as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # that is the disk's fault
            raise
        raise LoadError(f"The archive cannot be read: {str(error).rstrip('.')}.") from error


def verify_zip(archive: zipfile.ZipFile) -> None:
    """Raise unless each file has its checksum, and the name that the directory gives it."""
    if any(_ZIP_ENTRY in info.extra + info.comment for info in archive.infolist()):  # it hides later files
        raise zipfile.BadZipFile("its directory is damaged")
    if (name := archive.testzip()) is not None:
        raise zipfile.BadZipFile(f"{name[:200]!a} is damaged")


def _verify_tar_end(tar: tarfile.TarFile, max_bytes: float) -> None:
    """Raise unless only zeros follow the last file. tarfile takes a damaged or missing header for the end."""
    assert tar.fileobj
    tar.fileobj.seek(tar.offset)
    padding = 0
    while chunk := tar.fileobj.read(2**20):
        padding += len(chunk)
        if chunk.strip(b"\0") or padding > max_bytes:
            raise tarfile.ReadError("it is damaged, or has data after its end")
    if padding < tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it is cut short")


def _tar_member(tar: tarfile.TarFile, entry: tarfile.TarInfo) -> Member:
    name = "" if entry.isdir() else entry.name
    return Member(name, entry.size, partial(tar.extractfile, entry) if entry.isfile() else None)


def _zip_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Member:
    is_link = stat.S_ISLNK(info.external_attr >> 16)
    name = "" if info.filename.endswith("/") else info.filename
    return Member(name, info.file_size, None if is_link else partial(archive.open, info))


def _within_limits(members: Iterable[Member], max_bytes: float) -> list[Member]:
    """List the members that are no folders, and stop at the first that is over the limits."""
    listed, size = [], 0
    for member in members:
        listed.append(member)
        size += member.size
        if len(listed) > MAX_MEMBERS or size > max_bytes:
            limits = f"{MAX_MEMBERS:,} files or {max_bytes / 2**20:g} MiB (`max_upload_mib`)"
            raise RequestTooLarge(f"Unpacked, the upload is over the limit of {limits}.")
    return [member for member in listed if member.name]
