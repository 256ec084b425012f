"""Reads adapters' digests from their files, and watches `adapter_dir` for changes."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from app import sources
from app.config import NAME_PATTERN, LocalConfig
from app.errors import InvalidRequest, LoadError
from app.registry.catalog import AdapterEntry
from app.registry.trust import is_inside
from app.sources.adapter_files import adapter_digest, read_kind, tokenizer_files_above
from app.sources.digests import stat_signature

AdapterHosts = Mapping[str, tuple[LocalConfig, Mapping[str, str | None]]]  # each with its revisions
STABLE_AFTER_S = 1.0  # a folder that changed more recently may be in the middle of being copied


def read_digest(adapter: AdapterEntry) -> AdapterEntry:
    """Return the entry with its files' current digest. If they are incomplete, it keeps the last one."""
    try:
        revision = adapter.revision or sources.resolve_revision(adapter.source, None)
        digest = adapter_digest(folder := sources.fetch(adapter.source, revision))
        kind = read_kind(folder)
    except LoadError as error:
        return replace(adapter, error=error.message)
    return replace(adapter, revision=revision, digest=digest, error=None, kind=kind)


def read_if_stable(adapter: AdapterEntry) -> tuple[AdapterEntry, float]:
    """Like `read_digest`, unless the files have just changed. Also returns the seconds left to wait.

    Between two files of a copy, a folder can look complete when it is not.
    """
    changes = [status.st_ctime for status in _file_stats(Path(adapter.source).expanduser())]
    age = time.time() - max(changes, default=0)
    if abs(age) < STABLE_AFTER_S:  # a file server's clock may be ahead of ours
        return replace(adapter, error=f"{adapter.source} is still being written."), STABLE_AFTER_S - age
    return read_digest(adapter), 0


def check_source(source: str, config: LocalConfig) -> str:
    """Check that an admin route may load an adapter from `source`, and return it as it is to be stored."""
    if not sources.is_local(source):
        return source
    configured = [adapter.source for adapter in config.adapters.values() if sources.is_local(adapter.source)]
    if is_inside(source, filter(None, [config.adapter_dir, *config.adapter_roots, *configured])):
        return os.path.realpath(Path(source).expanduser())
    raise InvalidRequest(
        "'lora_path' must be a hub id, or lie in the base model's `adapter_dir` or `adapter_roots`.",
        "lora_path",
    )


class WatchedFolder:
    """A model's `adapter_dir`. A subfolder is read again once its files have stopped changing."""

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


class DiscoveredAdapters:
    """The adapters that the models' configs name, and those in their `adapter_dir`.

    Whatever `previous` has read already is taken from there.
    """

    def __init__(self, hosts: AdapterHosts, previous: Self | None) -> None:
        self._declared = {
            # Steering and capture stay with the name, whatever its version.
            name: AdapterEntry(
                base,
                origin="config",
                revision=revisions.get(entry.source),
                **entry.model_dump(exclude={"steering", "capture"}),
            )
            for base, (host, revisions) in hosts.items()
            for name, entry in host.adapters.items()
        }
        self._configured: dict[str, AdapterEntry] = {
            name: previous._configured[name]
            if previous and previous._declared.get(name) == entry
            else read_digest(entry)
            for name, entry in self._declared.items()
        }
        self._folders: dict[tuple[str, str], WatchedFolder] = {}
        for base, (host, _) in hosts.items():
            if path := host.adapter_dir:
                known = previous._folders.get((base, path)) if previous else None
                self._folders[base, path] = known or WatchedFolder(base, path)
                if not known:
                    self._folders[base, path].scan()

    @property
    def all(self) -> dict[str, AdapterEntry]:
        """Each name's adapter. The config's comes first, and then the first folder's."""
        folders = reversed(self._folders.values())
        return {name: each for folder in folders for name, each in folder.adapters.items()} | self._configured

    @property
    def hidden(self) -> list[AdapterEntry]:
        """The adapters in folders whose name belongs to another."""
        chosen = self.all
        return [
            watched
            for folder in self._folders.values()
            for name, watched in folder.adapters.items()
            if Path(chosen[name].source).expanduser().absolute() != Path(watched.source)
            or chosen[name].base != watched.base
        ]

    @property
    def warnings(self) -> list[str]:
        return [warning for folder in self._folders.values() for warning in folder.warnings]

    def scan(self) -> None:
        for folder in self._folders.values():
            folder.scan()

    def read_again(self, name: str) -> float:
        """Read one adapter's files again. Returns the seconds until they will count as stable."""
        wait = 0.0
        if name in self._configured:
            self._configured[name], wait = read_if_stable(self._configured[name])
        return max([wait, *(folder.scan_adapter(name) for folder in self._folders.values())])


def _file_stats(folder: Path) -> Iterator[os.stat_result]:
    """Yield the status of every file that may be part of an adapter, which may be a subfolder away."""
    with suppress(OSError):
        for entry in list(os.scandir(folder)):
            if entry.is_file():
                yield entry.stat()
            elif not entry.name.startswith("checkpoint-"):
                yield from map(Path.stat, Path(entry).glob("*.jinja"))
                yield from map(Path.stat, Path(entry).glob("adapter*"))
                if entry.name == "encoder" or entry.name[0].isdigit():  # an encoder's modules
                    yield from map(Path.stat, Path(entry).rglob("*"))
        yield from map(Path.stat, tokenizer_files_above(folder).values())
