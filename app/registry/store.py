"""The only writer of the catalog."""

import threading
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from app.config import INGRESS, REGISTRY, Config, check_routers
from app.errors import InvalidRequest, LoadError
from app.registry.adapter_folders import WatchedFolder, check_source, read_digest, read_if_stable
from app.registry.catalog import AdapterEntry, Catalog, Change
from app.registry.editing import StateEditor, as_generators
from app.registry.state_file import SavedState, file_version, locked


class CatalogStore:
    """Builds the catalog from the config, the watched folders and the saved state.

    Its methods read and write files, and may be called from any thread. `catalog` is replaced, never changed.
    """

    def __init__(self, config: Config, state_dir: Path, revisions: Mapping[str, str | None]) -> None:
        self.catalog = Catalog()
        self._config, self._state_dir = config, state_dir
        self._lock = threading.Lock()
        self._saved_version, self._saved = file_version(state_dir), SavedState.read(state_dir)
        self._configured = {
            name: read_digest(
                AdapterEntry(base, origin="config", revision=revisions.get(entry.source), **dict(entry))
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

    def scan(self) -> None:
        """Read the watched folders again, and any change that another registry has saved."""
        with self._lock:
            with suppress(LoadError):  # a change will report it
                self._read_saved_if_changed()
            for folder in self._folders:
                folder.scan()
            self._publish()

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
        with self._lock, locked(self._state_dir):
            if self._read_saved_if_changed():
                self._publish()
            saved = StateEditor(self._config, self.catalog, self._discovered(), self._saved).apply(change)
            saved.write(self._state_dir)
            self._saved_version, self._saved = file_version(self._state_dir), saved
            self._publish()

    def _read_saved_if_changed(self) -> bool:
        if (version := file_version(self._state_dir)) in (None, self._saved_version):
            return False
        self._saved_version, self._saved = version, SavedState.read(self._state_dir)
        return True

    def _read_again(self, name: str) -> float:
        with self._lock:
            waits = [folder.scan_adapter(name) for folder in self._folders]
            for adapters in (self._saved.adapters, self._configured):
                if name in adapters:
                    adapters[name], wait = read_if_stable(adapters[name])
                    waits.append(wait)
            if name in self.catalog.adapters or any(name in folder.adapters for folder in self._folders):
                self._publish()
        return max(waits, default=0)

    def _discovered(self) -> dict[str, AdapterEntry]:
        watched = {
            name: found for folder in reversed(self._folders) for name, found in folder.adapters.items()
        }
        return watched | self._configured

    def _publish(self) -> None:
        saved, config, discovered = self._saved, self._config, self._discovered()
        taken = {INGRESS, REGISTRY, *config.models}
        aliases = {n: to for n, to in (config.aliases | saved.aliases).items() if to and n not in taken}
        taken |= aliases.keys()
        adapters = {
            n: a for n, a in discovered.items() if saved.removed.get(n, "") != a.digest
        } | saved.adapters
        served = {n: a for n, a in adapters.items() if n not in taken and a.base in config.generators}

        warnings = [warning for folder in self._folders for warning in folder.warnings]
        unserved = [adapter for name, adapter in adapters.items() if name not in served]
        unserved += [
            a for folder in self._folders for n, a in folder.adapters.items() if discovered[n] is not a
        ]
        warnings += [
            f"{a.source} is not served: its name is taken, or its generator is gone." for a in unserved
        ]
        routing = {name: entry for name, entry in saved.routing.items() if name in config.routers}
        routers = saved.route_targets(config)
        try:
            check_routers(routers, as_generators(routers))
        except ValueError as error:  # the config has changed since they were saved
            routing = {}
            warnings.append(f"The saved routes are not used: with this config, {error}.")
        catalog = Catalog(
            self.catalog.version,
            served,
            aliases,
            saved.loads,
            frozenset(saved.unloaded),
            tuple(warnings),
            routing,
        )
        if catalog != self.catalog or not catalog.version:
            self.catalog = replace(catalog, version=uuid.uuid4().hex)
