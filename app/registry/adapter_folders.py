"""Looks at adapters' files, wherever they are."""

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
from app.registry.catalog import Adapter
from app.sources.adapter_files import adapter_digest
from app.sources.digests import stat_signature

QUIET_S = 1.0  # a folder that changed more recently may be in the middle of being copied


def read(adapter: Adapter) -> Adapter:
    """With the digest that its files have now. If they are not whole, it keeps the last one."""
    try:
        revision = adapter.revision or sources.resolve_revision(adapter.source, None)
        digest = adapter_digest(sources.fetch(adapter.source, revision))
    except LoadError as error:
        return replace(adapter, error=error.message)
    return replace(adapter, revision=revision, digest=digest, error=None)


def read_at_rest(adapter: Adapter) -> tuple[Adapter, float]:
    """Between two files of a copy, a folder looks whole and is not. Also gives the seconds left to wait."""
    changes = [status.st_ctime for status in _statuses(Path(adapter.source).expanduser())]
    age = time.time() - max(changes, default=0)
    if abs(age) < QUIET_S:  # a file server's clock may be ahead of ours
        return replace(adapter, error=f"{adapter.source} is still being written."), QUIET_S - age
    return read(adapter), 0


def permitted(source: str, config: GeneratorConfig) -> str:
    """`source` as it is to be kept, if a route may read from there."""
    if sources.is_gguf(source):
        raise InvalidRequest("An adapter cannot be a GGUF file.", "lora_path")
    if not sources.is_local(source):
        return source
    own = [adapter.source for adapter in config.adapters.values() if sources.is_local(adapter.source)]
    roots = [
        Path(root).expanduser().resolve()
        for root in [config.adapter_dir, *config.adapter_roots, *own]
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
    """A generator's `adapter_dir`. A subfolder is read again when its files have changed and come to rest."""

    def __init__(self, base: str, path: str) -> None:
        self.adapters: dict[str, Adapter] = {}
        self.warnings: list[str] = []
        self._base, self._path = base, Path(path).expanduser().absolute()
        self._stamps: dict[str, list[tuple[int, ...]]] = {}

    def scan(self) -> None:
        try:
            names = {p.name for p in self._path.iterdir() if p.is_dir() and not p.name.startswith(".")}
        except OSError as error:  # shared storage may be away for a moment, so nothing is forgotten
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
            self.look_at(name)

    def look_at(self, name: str) -> float:
        """Returns the seconds until the subfolder will have come to rest."""
        folder = self._path / name
        if not re.fullmatch(NAME_PATTERN, name) or not os.path.isdir(folder):  # noqa: PTH112  (it never raises)
            return 0
        stamps = sorted(map(stat_signature, _statuses(folder)))
        adapter = self.adapters.get(name) or Adapter(self._base, str(folder), "adapter_dir")
        if stamps == self._stamps.get(name) and not adapter.error:
            return 0
        (self.adapters[name], wait), self._stamps[name] = read_at_rest(adapter), stamps
        return wait


def _statuses(folder: Path) -> Iterator[os.stat_result]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from (entry.stat() for entry in entries if entry.is_file())
