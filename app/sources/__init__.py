"""Finds, downloads and fingerprints a model's files."""

from app.sources.digests import fingerprint
from app.sources.folders import cache_folder
from app.sources.resolve import (
    check_generator,
    fetch,
    is_downloaded,
    is_gguf,
    is_local,
    local_path,
    resolve_revision,
)

__all__ = [
    "cache_folder",
    "check_generator",
    "fetch",
    "fingerprint",
    "is_downloaded",
    "is_gguf",
    "is_local",
    "local_path",
    "resolve_revision",
]
