"""The format of a backup: a tar file of a `state_dir`'s files, and then a manifest with their hashes."""

import hashlib
import lzma
import os
import tarfile
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import IO

from pydantic import BaseModel, ValidationError

from app.errors import LoadError, ModelUnavailable
from app.registry.backups.snapshot import StateSnapshot
from app.registry.disk_space import DiskSpace
from app.registry.state_dir import SAVED
from app.sources.digests import fingerprint_of_hashes
from app.sources.folders import sync

FORMAT = 1
MANIFEST = "roundhouse-backup.json"
CHUNK_BYTES = 4 * 2**20
_MAX_MANIFEST_BYTES = 2**28
_UNREADABLE = (EOFError, ValueError, lzma.LZMAError, tarfile.TarError, zlib.error)


class _Format(BaseModel):
    roundhouse_backup: int


class BackupManifest(_Format):
    """The last member of a backup."""

    release: str  # of Roundhouse
    created: int
    sha256: dict[str, str]  # of every other member
    versions: list[str]  # the pushed ones, as `NAME@N`
    num_files: int  # of the Files API
    damaged: list[str]  # the versions and files that were not whole in `state_dir`
    left_out: list[str]


def archive_chunks(snapshot: StateSnapshot) -> Iterator[bytes]:
    """Yield a backup in pieces, none of them empty. `tarfile` alone cannot pause within a member."""
    created, hashes = int(time.time()), {}
    for name, size in snapshot.sizes.items():
        pending, digest, left = _header(name, size, created), hashlib.sha256(), size
        with (snapshot.folder / name).open("rb") as file:
            while left:
                if not (chunk := file.read(min(left, CHUNK_BYTES))):
                    raise ModelUnavailable(f"{name} was cut short during the backup. Try again.")
                digest.update(chunk)
                pending, left = pending + chunk, left - len(chunk)
                if left:
                    yield pending
                    pending = b""
        hashes[name] = digest.digest()
        yield pending + _padding(size)
    manifest = BackupManifest(
        roundhouse_backup=FORMAT,
        release=version("roundhouse-serve"),
        created=created,
        sha256={name: digest.hex() for name, digest in hashes.items()},
        versions=list(snapshot.versions),
        num_files=len(snapshot.uploaded),
        damaged=_find_damaged(snapshot, hashes),
        left_out=snapshot.left_out,
    )
    content = manifest.model_dump_json(indent=2).encode()
    end = bytes(2 * tarfile.BLOCKSIZE)
    yield _header(MANIFEST, len(content), created) + content + _padding(len(content)) + end


def read_archive(path: Path, into: Path | None = None) -> BackupManifest:
    """Check every file of a backup against its manifest, and also write them `into` a new folder.

    The backup may have been compressed with gzip, bzip2 or xz.
    """
    with ExitStack() as stack:
        try:
            tar = stack.enter_context(tarfile.open(path))
            members = {member.name: member for member in tar if not member.isdir()}
            manifest = _read_manifest(tar, members.pop(MANIFEST, None))
            if differing := members.keys() ^ manifest.sha256.keys():
                raise ValueError(f"its manifest and its files differ in {min(differing)!r}")
            if unsafe := [name for name, member in members.items() if not _is_saved_file(member)]:
                raise ValueError(f"{unsafe[0]!r} is no file of a `state_dir`")
        except OSError as error:
            raise LoadError(f"Cannot read {path}: {error.strerror or error}.") from None
        except _UNREADABLE as error:
            raise _damaged(path, error) from None
        if into:
            DiskSpace(into.parent).check_room(sum(member.size for member in members.values()))
            into.mkdir(mode=0o700)
        for name, member in members.items():
            try:
                if _copy(tar.extractfile(member), into and into / name) != manifest.sha256[name]:
                    raise ValueError(f"{name} is not as it was saved")
            except _UNREADABLE as error:
                raise _damaged(path, error) from None
    if into:
        for each in (into, *into.rglob("*")):
            each.chmod(0o700 if each.is_dir() else 0o600)
            sync(each)
    return manifest


def _damaged(path: Path, error: Exception) -> LoadError:
    cause = str(error) if type(error) is ValueError else "it is no whole tar file"
    return LoadError(f"{path} is damaged, or is no backup: {cause}.")


def _header(name: str, size: int, created: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size, member.mtime, member.mode = size, created, 0o600
    return member.tobuf()


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def _find_damaged(snapshot: StateSnapshot, hashes: dict[str, bytes]) -> list[str]:
    """Return the versions whose files do not have their digest, and the uploaded files that are missing."""
    folders: dict[str, dict[str, bytes]] = {}
    for name, digest in hashes.items():
        if name.startswith("versions/"):
            _, folder, inner = name.split("/", 2)
            folders.setdefault(folder, {})[inner] = digest
    whole = {folder for folder, own in folders.items() if fingerprint_of_hashes(own) == folder}
    missing = [each for each in snapshot.uploaded if f"files/{each}" not in hashes]
    return [name for name, digest in snapshot.versions.items() if digest not in whole] + missing


def _read_manifest(tar: tarfile.TarFile, member: tarfile.TarInfo | None) -> BackupManifest:
    if not (member and member.isfile() and member.size <= _MAX_MANIFEST_BYTES):
        raise ValueError("it does not end with a manifest")
    file = tar.extractfile(member)
    content = file.read() if file else b""
    try:
        if (found := _Format.model_validate_json(content).roundhouse_backup) != FORMAT:
            raise LoadError(f"This backup has format {found}, and this release reads format {FORMAT}.")
        return BackupManifest.model_validate_json(content)
    except ValidationError:
        raise ValueError("its manifest cannot be read") from None


def _is_saved_file(member: tarfile.TarInfo) -> bool:
    parts = PurePosixPath(member.name).parts
    return member.isfile() and bool(parts) and parts[0] in SAVED and ".." not in parts


def _copy(source: IO[bytes] | None, target: Path | None) -> str:
    """Write a member to a file, or nowhere, and return its hash."""
    assert source
    if target:
        target.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with (target or Path(os.devnull)).open("wb") as file:
        while chunk := source.read(CHUNK_BYTES):
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest()
