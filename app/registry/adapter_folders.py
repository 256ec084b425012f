"""Reads adapters' digests from their files, and watches `adapter_dir` for changes."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from app import sources
from app.config import NAME_PATTERN, GeneratorConfig
from app.errors import InvalidRequest, LoadError
from app.registry.catalog import AdapterEntry
from app.sources.adapter_files import adapter_digest, tokenizer_files_above
from app.sources.digests import stat_signature

STABLE_AFTER_S = 1.0  # a folder that changed more recently may be in the middle of being copied


def read_digest(adapter: AdapterEntry) -> AdapterEntry:
    """Return the entry with its files' current digest. If they are incomplete, it keeps the last one."""
    try:
        revision = adapter.revision or sources.resolve_revision(adapter.source, None)
        digest = adapter_digest(sources.fetch(adapter.source, revision))
    except LoadError as error:
        return replace(adapter, error=error.message)
    return replace(adapter, revision=revision, digest=digest, error=None)


def read_if_stable(adapter: AdapterEntry) -> tuple[AdapterEntry, float]:
    """Like `read_digest`, unless the files have just changed. Also returns the seconds left to wait.

    Between two files of a copy, a folder can look complete when it is not.
    """
    changes = [status.st_ctime for status in _file_stats(Path(adapter.source).expanduser())]
    age = time.time() - max(changes, default=0)
    if abs(age) < STABLE_AFTER_S:  # a file server's clock may be ahead of ours
        return replace(adapter, error=f"{adapter.source} is still being written."), STABLE_AFTER_S - age
    return read_digest(adapter), 0


def check_source(source: str, config: GeneratorConfig) -> str:
    """Check that an admin route may load an adapter from `source`, and return it as it is to be stored."""
    if not sources.is_local(source):
        return source
    configured = [adapter.source for adapter in config.adapters.values() if sources.is_local(adapter.source)]
    roots = [
        Path(root).expanduser().resolve()
        for root in [config.adapter_dir, *config.adapter_roots, *configured]
        if root
    ]
    with suppress(OSError, RuntimeError, ValueError):
        path = Path(source).expanduser().resolve()
        if any(path.is_relative_to(root) for root in roots):
            return str(path)
    raise InvalidRequest(
        "'lora_path' must be a hub id, or lie in the generator's `adapter_dir` or `adapter_roots`.",
        "lora_path",
    )


class WatchedFolder:
    """A generator's `adapter_dir`. A subfolder is read again once its files have stopped changing."""

    def __init__(self, base: str, path: str) -> None:
        self.adapters: dict[str, AdapterEntry] = {}
        self.warnings: list[str] = []
        self._base, self._path = base, Path(path).expanduser().absolute()
        self._stamps: dict[str, list[tuple[int, ...]]] = {}

    def scan(self) -> None:
        try:
            names = {p.name for p in self._path.iterdir() if p.is_dir() and not p.name.startswith(".")}
        except OSError as error:  # shared storage may be briefly unavailable, so keep the known adapters
            self.warnings = [f"Cannot list {self._path}: {error.strerror}."]
            return
        valid = {name for name in names if re.fullmatch(NAME_PATTERN, name)}
        self.warnings = [
            f"{str(self._path / name)!a} cannot be a model's name." for name in sorted(names - valid)
        ]
        for name in self.adapters.keys() - valid:
            del self.adapters[name]
            self._stamps.pop(name, None)
        for name in sorted(valid):
            self.scan_adapter(name)

    def scan_adapter(self, name: str) -> float:
        """Read one subfolder if it has changed. Returns the seconds until it will count as stable."""
        folder = self._path / name
        if "/" in name or not re.fullmatch(NAME_PATTERN, name):  # a name from a request must not be a path
            return 0
        if not os.path.isdir(folder):  # noqa: PTH112  (it never raises)
            return 0
        stamps = sorted(map(stat_signature, _file_stats(folder)))
        adapter = self.adapters.get(name) or AdapterEntry(self._base, str(folder), "adapter_dir")
        if stamps == self._stamps.get(name) and not adapter.error:
            return 0
        (self.adapters[name], wait), self._stamps[name] = read_if_stable(adapter), stamps
        return wait


def _file_stats(folder: Path) -> Iterator[os.stat_result]:
    """Yield the status of every file that may be part of an adapter, which may be a subfolder away."""
    with suppress(OSError):
        for entry in list(os.scandir(folder)):
            if entry.is_file():
                yield entry.stat()
            elif not entry.name.startswith("checkpoint-"):
                yield from map(Path.stat, Path(entry).glob("*.jinja"))
                yield from map(Path.stat, Path(entry).glob("adapter*"))
        yield from map(Path.stat, tokenizer_files_above(folder).values())
