"""Content fingerprints. A large file's hash is cached, so that a second start does not read the file."""

import hashlib
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from app.sources.caches import cache_entry, load_entry, save_entry

_MIN_CACHED_SIZE = 2**20  # bytes
# File times are coarse, so a file younger than this could change again and keep its signature.
_MIN_CACHED_AGE_NS = 2 * 10**9


def fingerprint(files: Iterable[Path], *settings: object) -> str:
    """Return a hash of the files' content, not their location, and of the `repr` of any settings."""
    return _combine(map(_digest, sorted(files)), settings)


def fingerprint_by_name(files: Mapping[str, Path], *settings: object) -> str:
    """Return the fingerprint of some files and of their names in a model's folder, wherever they lie."""
    return fingerprint_of_hashes({name: _digest(path) for name, path in files.items()}, *settings)


def fingerprint_of_hashes(hashes: Mapping[str, bytes], *settings: object) -> str:
    """Return `fingerprint_by_name` of the files that have these SHA-256 hashes."""
    return _combine([hashes[name] for name in sorted(hashes, key=Path)], (sorted(hashes), *settings))


def steered_fingerprint(weights: str, digests: Mapping[str, str], scales: Mapping[str, float]) -> str:
    """Return the fingerprint of some weights under steering. Scales of 0 leave it as it is."""
    applied = [(digests.get(name), float(scale)) for name, scale in sorted(scales.items()) if scale]
    return fingerprint([], weights, applied) if applied else weights


def stat_signature(status: os.stat_result) -> tuple[int, ...]:
    """Return a value that changes when the file does. It includes ctime, which cannot be set back."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _combine(hashes: Iterable[bytes], settings: tuple[object, ...]) -> str:
    return hashlib.sha256(repr(settings).encode() + b"".join(hashes)).hexdigest()[:32]


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size < _MIN_CACHED_SIZE or time.time_ns() - status.st_ctime_ns < _MIN_CACHED_AGE_NS:
            return hashlib.file_digest(file, "sha256").digest()
        entry = cache_entry("digests", hashlib.sha256(bytes(path.resolve())).hexdigest())
        header = f"1 {stat_signature(status)} ".encode()
        if (cached := load_entry(entry))[:-32] == header:
            return cached[-32:]
        digest = hashlib.file_digest(file, "sha256").digest()
    save_entry(entry, header + digest)
    return digest
