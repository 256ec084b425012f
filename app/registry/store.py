"""The only writer of the catalog."""

import math
import sqlite3
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from app.config import Config
from app.errors import InvalidRequest, LoadError, ModelUnavailable
from app.registry import storage
from app.registry.adapter_folders import check_source, read_digest, read_if_stable
from app.registry.batches.records import pending_versions
from app.registry.catalog import ORIGINAL, AdapterEntry, Catalog, History
from app.registry.changes import (
    AddVersion,
    Change,
    PruneVersions,
    RegisterAdapter,
    SetLoaded,
    SetModel,
    SetPause,
    SetVersion,
    UnsavedChange,
    VersionChange,
)
from app.registry.database import Database
from app.registry.editing import StateEditor
from app.registry.models import ConfiguredModels, ServedModels
from app.registry.pauses import Pauses
from app.registry.publishing import build_catalog
from app.registry.references import check_dependencies
from app.registry.saved_state import SavedState, saved_revision
from app.registry.versions import INCOMPLETE, VersionStore


class CatalogStore:
    """Keeps the catalog up to date with the config, the watched folders and the saved state.

    Its methods read and write files, and may be called from any thread. `catalog` is replaced, never changed.
    """

    def __init__(self, configured: ConfiguredModels, state_dir: Path) -> None:
        self.catalog = Catalog()
        self._database = Database(state_dir.absolute())
        self.versions = VersionStore(self._database)
        self._overtaken: list[str] = []  # warnings about the live changes that the config has replaced
        self._other_warnings: tuple[str, ...] = ()
        self._pauses = Pauses()
        self._cache_salts: dict[str, str] = {}
        self._swept_at = -math.inf
        self._lock = threading.Lock()
        with self._database.read() as connection:
            self._revision = saved_revision(connection)
            self._saved = SavedState.read(self._database, connection)
        self._models = ServedModels(configured, self._saved.models)
        self.configure(configured)
        self.scan()

    @property
    def configured(self) -> ConfiguredModels:
        return self._models.configured

    @property
    def config(self) -> Config:
        """The server's config, with the live changes to its models."""
        return self._models.config

    def configure(self, configured: ConfiguredModels) -> None:
        """Take the config's models, and forget the live changes that it has overtaken."""
        with self._lock:
            saved = self._saved
            self._models = models = ServedModels(configured, saved.models, self._models)
            overtaken = {name: each for name, each in saved.models.items() if name not in models.changes}
            self._overtaken += [
                f"The live change to '{name}' was dropped, because {configured.why_overtaken(name, change)}"
                for name, change in overtaken.items()
                if change.body != configured.entry(name)
            ]
            saved.models = dict(models.changes)
            if models.bases.record(saved) or overtaken:  # save that now, before the config can change again
                with suppress(ModelUnavailable), self._database.write() as connection:
                    if saved_revision(connection) == self._revision:
                        saved.write(connection)
            self._publish()

    def scan(self, other_warnings: tuple[str, ...] = ()) -> None:
        """Read the watched folders again, and any change that another registry has saved.

        It also verifies the files of the versions that were incomplete, and now and then of all.
        `other_warnings` are published with the catalog's own.
        """
        with self._lock:
            self._other_warnings = other_warnings
            if is_due := time.monotonic() >= self._swept_at + storage.SWEEP_PERIOD_S:
                self._swept_at = time.monotonic()
            with suppress(LoadError), self._database.read() as connection:  # a change will report an error
                self._read_saved_if_changed(connection)
            self._models.adapters.scan()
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
        source = check_source(adapter.source, self.config.adapter_hosts[adapter.base])
        adapter = read_digest(replace(adapter, source=source))
        if adapter.error:
            raise InvalidRequest(adapter.error, "lora_path")
        return adapter

    def preview(self, change: Change) -> Catalog:
        """Return the catalog that a change would give, or raise as `apply` would."""
        with self._lock:
            saved = self._edit(change)
        models = self._models.with_changes(saved.models)  # this can download adapters, so it holds no lock
        with self._lock:
            return self._check(change, models, saved)

    def apply(self, change: Change) -> None:
        """Save a change to disk and publish it. If this raises, nothing has changed."""
        with self._lock:
            if isinstance(change, UnsavedChange):
                self._apply_unsaved(change)
                return
            with self._database.write(is_urgent=True) as connection:
                if self._read_saved_if_changed(connection):
                    self._publish()
                if isinstance(change, PruneVersions):
                    change = replace(change, in_batches=pending_versions(connection, change.name))
                saved = self._edit(change)
                if isinstance(change, RegisterAdapter | VersionChange | SetLoaded):
                    self._models.bases.forget()
                self._models.bases.record(saved)
                models = self._models.with_changes(saved.models)
                self._check(change, models, saved)
                revision = saved.write(connection)
            dropped = self._saved.digests - saved.digests
            self._revision, self._saved, self._models = revision, saved, models
            self._publish()
            self.versions.delete(dropped)

    def _apply_unsaved(self, change: UnsavedChange) -> None:
        if isinstance(change, SetPause):
            self._pauses.apply(change)
        else:
            self._cache_salts |= dict.fromkeys(change.generators, uuid.uuid4().hex)
        self._publish()

    def _edit(self, change: Change) -> SavedState:
        return StateEditor(self._models, self.catalog, self._saved).apply(change)

    def _check(self, change: Change, models: ServedModels, saved: SavedState) -> Catalog:
        """Make the checks that need files or the new catalog, and return that."""
        if isinstance(change, AddVersion):
            self.versions.check_present(change.version.digest)
            self.versions.verify([change.version])
        elif isinstance(change, SetVersion):
            self._check_servable(change.name, saved.histories[change.name])
        catalog = build_catalog(models, saved, self.versions)
        if isinstance(change, SetModel):
            check_dependencies(self.catalog, catalog)
        return catalog

    def _check_servable(self, name: str, history: History) -> None:
        cause = self._models.bases.mismatch(self.catalog.adapter(name := f"{name}@{history.current}"))
        if version := history.versions.get(history.current or ORIGINAL):
            self.versions.verify([version])
            cause = INCOMPLETE if version.digest in self.versions.incomplete else cause
        if cause:
            raise InvalidRequest(f"'{name}' cannot be served. {cause}", "version")

    def _read_saved_if_changed(self, connection: sqlite3.Connection) -> bool:
        if (revision := saved_revision(connection)) in (None, self._revision):
            return False
        self._revision, self._saved = revision, SavedState.read(self._database, connection)
        self._models = self._models.with_changes(self._saved.models)
        return True

    def _read_again(self, name: str) -> float:
        name = name.removesuffix(f"@{ORIGINAL}")
        with self._lock:
            discovered, registered = self._models.adapters, self._saved.adapters
            waits = [discovered.read_again(name)]
            if name in registered:
                registered[name], wait = read_if_stable(registered[name])
                waits.append(wait)
            if self.catalog.base_of(name) or name in discovered.all:
                self._publish()
        return max(waits)

    def _publish(self) -> None:
        self.versions.in_use = self._saved.digests
        catalog = build_catalog(self._models, self._saved, self.versions)
        warnings = (*self._other_warnings, *self._overtaken, *self._pauses.warnings(), *catalog.warnings)
        catalog = replace(
            catalog,
            version=self.catalog.version,
            warnings=warnings,
            pauses=self._pauses.modes(),
            cache_salts=dict(self._cache_salts),
        )
        if catalog != self.catalog or not catalog.version:
            self.catalog = replace(catalog, version=uuid.uuid4().hex)
