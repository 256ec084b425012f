"""Finds, downloads and fingerprints a model's files."""

from app.sources.caches import cache_entry, hold
from app.sources.digests import fingerprint
from app.sources.folders import cache_folder
from app.sources.resolve import (
    fetch,
    fetch_adapter,
    fetch_config,
    fetch_file,
    is_downloaded,
    is_gguf,
    is_hub_file,
    is_local,
    local_path,
    resolve_revision,
)

__all__ = [
    "cache_entry",
    "cache_folder",
    "fetch",
    "fetch_adapter",
    "fetch_config",
    "fetch_file",
    "fingerprint",
    "hold",
    "is_downloaded",
    "is_gguf",
    "is_hub_file",
    "is_local",
    "local_path",
    "resolve_revision",
]
