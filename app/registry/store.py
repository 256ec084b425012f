"""The only writer of the catalog."""

import math
import sqlite3
import threading
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from app.config import INGRESS, REGISTRY, Config, check_routers
from app.errors import InvalidRequest, LoadError, ModelUnavailable
from app.registry import storage
from app.registry.adapter_folders import WatchedFolder, check_source, read_digest, read_if_stable
from app.registry.bases import BaseModels
from app.registry.batches.records import pending_versions
from app.registry.catalog import ORIGINAL, AdapterEntry, Catalog, History
from app.registry.changes import (
    AddVersion,
    Change,
    PruneVersions,
    RegisterAdapter,
    SetLoaded,
    SetVersion,
    VersionChange,
)
from app.registry.database import Database
from app.registry.editing import StateEditor, as_generators
from app.registry.saved_state import SavedState, saved_revision
from app.registry.versions import INCOMPLETE, VersionStore


class CatalogStore:
    """Builds the catalog from the config, the watched folders and the saved state.

    Its methods read and write files, and may be called from any thread. `catalog` is replaced, never changed.
    """

    def __init__(self, config: Config, state_dir: Path, revisions: Mapping[str, str | None]) -> None:
        self.catalog = Catalog()
        self.database = Database(state_dir.absolute())
        self.versions = VersionStore(self.database)
        self._config, self._bases = config, BaseModels(config, revisions)
        self._other_warnings: tuple[str, ...] = ()
        self._swept_at = -math.inf
        self._lock = threading.Lock()
        with self.database.read() as connection:
            self._revision = saved_revision(connection)
            self._saved = SavedState.read(self.database, connection)
        if self._bases.record(self._saved):
            self._save_migrated()
        self._configured = {
            name: read_digest(
                AdapterEntry(
                    base,
                    origin="config",
                    revision=revisions.get(entry.source),
                    **entry.model_dump(
                        exclude={"steering"}
                    ),  # that stays with the name, whatever its version
                )
            )
            for base, generator in config.generators.items()
            for name, entry in generator.adapters.items()
        }
        self._folders = [
            WatchedFolder(base, generator.adapter_dir)
            for base, generator in config.generators.items()
            if generator.adapter_dir
        ]
        self.scan()

    def scan(self, other_warnings: tuple[str, ...] = ()) -> None:
        """Read the watched folders again, and any change that another registry has saved.

        It also verifies the files of the versions that were incomplete, and now and then of all.
        `other_warnings` are published with the catalog's own.
        """
        with self._lock:
            self._other_warnings = other_warnings
            if is_due := time.monotonic() >= self._swept_at + storage.SWEEP_PERIOD_S:
                self._swept_at = time.monotonic()
            with suppress(LoadError), self.database.read() as connection:  # a change will report an error
                self._read_saved_if_changed(connection)
            for folder in self._folders:
                folder.scan()
            incomplete = self.versions.incomplete
            self.versions.verify(each for each in self._saved.versions if is_due or each.digest in incomplete)
            self._publish()
            if is_due:
                self.versions.sweep()

    def look_up(self, name: str) -> None:
        """Read the files of `name` again, because a request found the catalog out of date."""
        if wait := self._read_again(name):
            time.sleep(wait)
            self._read_again(name)

    def inspect(self, adapter: AdapterEntry) -> AdapterEntry:
        """Check an adapter that an admin route wants to register, and add its digest."""
        source = check_source(adapter.source, self._config.generators[adapter.base])
        adapter = read_digest(replace(adapter, source=source))
        if adapter.error:
            raise InvalidRequest(adapter.error, "lora_path")
        return adapter

    def apply(self, change: Change) -> None:
        """Save a change to disk and publish it. If this raises, nothing has changed."""
        with self._lock:
            with self.database.write(is_urgent=True) as connection:
                if self._read_saved_if_changed(connection):
                    self._publish()
                if isinstance(change, PruneVersions):
                    change = replace(change, in_batches=pending_versions(connection, change.name))
                saved = StateEditor(self._config, self.catalog, self._discovered(), self._saved).apply(change)
                if isinstance(change, RegisterAdapter | VersionChange | SetLoaded):
                    self._bases.forget()
                self._bases.record(saved)
                if isinstance(change, AddVersion):
                    self.versions.check_present(change.version.digest)
                    self.versions.verify([change.version])
                elif isinstance(change, SetVersion):
                    self._check_servable(change.name, saved.histories[change.name])
                revision = saved.write(connection)
            dropped = self._saved.digests - saved.digests
            self._revision, self._saved = revision, saved
            self._publish()
            self.versions.delete(dropped)

    def _save_migrated(self) -> None:
        """Save what was added to an earlier format now, before the config can change."""
        with suppress(ModelUnavailable), self.database.write() as connection:
            if saved_revision(connection) == self._revision:
                self._saved.write(connection)

    def _check_servable(self, name: str, history: History) -> None:
        cause = self._bases.mismatch(self.catalog.adapter(name := f"{name}@{history.current}"))
        if version := history.versions.get(history.current or ORIGINAL):
            self.versions.verify([version])
            cause = INCOMPLETE if version.digest in self.versions.incomplete else cause
        if cause:
            raise InvalidRequest(f"'{name}' cannot be served. {cause}", "version")

    def _read_saved_if_changed(self, connection: sqlite3.Connection) -> bool:
        if (revision := saved_revision(connection)) in (None, self._revision):
            return False
        self._revision, self._saved = revision, SavedState.read(self.database, connection)
        return True

    def _read_again(self, name: str) -> float:
        name = name.removesuffix(f"@{ORIGINAL}")
        with self._lock:
            waits = [folder.scan_adapter(name) for folder in self._folders]
            for adapters in (self._saved.adapters, self._configured):
                if name in adapters:
                    adapters[name], wait = read_if_stable(adapters[name])
                    waits.append(wait)
            if self.catalog.base_of(name) or any(name in folder.adapters for folder in self._folders):
                self._publish()
        return max(waits, default=0)

    def _discovered(self) -> dict[str, AdapterEntry]:
        watched = {
            name: found for folder in reversed(self._folders) for name, found in folder.adapters.items()
        }
        return watched | self._configured

    def _publish(self) -> None:
        saved, config, discovered = self._saved, self._config, self._discovered()
        self.versions.in_use = saved.digests
        taken = {INGRESS, REGISTRY, *config.models}
        aliases = {n: to for n, to in (config.aliases | saved.aliases).items() if to and n not in taken}
        taken |= aliases.keys()
        adapters = {
            n: a for n, a in discovered.items() if saved.removed.get(n, "") != a.digest
        } | saved.adapters
        served = {n: a for n, a in adapters.items() if n not in taken and a.base in config.generators}

        warnings = [*self._other_warnings, *(each for folder in self._folders for each in folder.warnings)]
        unserved = [adapter for name, adapter in adapters.items() if name not in served]
        unserved += [
            watched
            for folder in self._folders
            for name, watched in folder.adapters.items()
            if Path(discovered[name].source).expanduser().absolute() != Path(watched.source)
            or discovered[name].base != watched.base
        ]
        warnings += [
            f"{a.source} is not served: its name is taken, or its generator is gone." for a in unserved
        ]
        histories = {n: each for n, each in saved.histories.items() if self._fits(n, each, taken, served)}
        warnings += [
            f"The pushed versions of '{name}' are not served: they do not fit this config."
            for name in saved.histories.keys() - histories.keys()
        ]
        versions = self._adapter_versions(histories, served)
        served = {name: adapter for name, adapter in served.items() if name not in histories}
        served |= {n: versions[key] for n, h in histories.items() if (key := f"{n}@{h.current}") in versions}
        warnings += [
            f"'{name}' cannot be served. {cause}"
            for name, adapter in served.items()
            if (cause := self._bases.mismatch(adapter))
        ]
        warnings += [
            f"'{name}@{number}' cannot be served. {INCOMPLETE}"
            for name, history in histories.items()
            for number, version in history.versions.items()
            if version.digest in self.versions.incomplete
        ]
        routing = {name: entry for name, entry in saved.routing.items() if name in config.routers}
        routers = saved.route_targets(config)
        try:
            check_routers(routers, as_generators(routers))
        except ValueError as error:  # the config has changed since they were saved
            routing = {}
            warnings.append(f"The saved routes are not used: with this config, {error}.")
        catalog = Catalog(
            version=self.catalog.version,
            adapters=served,
            aliases=aliases,
            loads=saved.loads,
            unloaded=frozenset(saved.unloaded),
            warnings=tuple(warnings),
            routing=routing,
            histories=histories,
            adapter_versions=versions,
            router_folders={
                name: str(self.versions.folder_of(history.versions[history.current].digest))
                for name, history in histories.items()
                if history.current and not history.base
            },
            keys={key.digest: key for key in saved.keys.values()},
            power_percents={
                name: saved.power_percents.get(name, generator.power_percent)
                for name, generator in config.generators.items()
            },
        )
        if catalog != self.catalog or not catalog.version:
            self.catalog = replace(catalog, version=uuid.uuid4().hex)

    def _fits(self, name: str, history: History, taken: set[str], originals: dict[str, AdapterEntry]) -> bool:
        """Whether the config still has the router or the generator that some versions were pushed to."""
        if history.base is None:
            return name in self._config.routers
        same_base = name not in originals or originals[name].base == history.base
        return history.base in self._config.generators and name not in taken and same_base

    def _adapter_versions(
        self, histories: dict[str, History], originals: dict[str, AdapterEntry]
    ) -> dict[str, AdapterEntry]:
        """An entry for each version of the adapters that were pushed to, by `name@number`."""
        return {f"{name}@{ORIGINAL}": originals[name] for name in histories if name in originals} | {
            f"{name}@{number}": self.versions.adapter_entry(history.base, version)
            for name, history in histories.items()
            if history.base
            for number, version in history.versions.items()
        }
