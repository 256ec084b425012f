"""Finds, downloads and fingerprints a model's files."""

from app.sources.digests import fingerprint
from app.sources.folders import cache_folder
from app.sources.resolve import fetch, is_downloaded, is_gguf, is_local, local_path, resolve_revision

__all__ = [
    "cache_folder",
    "fetch",
    "fingerprint",
    "is_downloaded",
    "is_gguf",
    "is_local",
    "local_path",
    "resolve_revision",
]
