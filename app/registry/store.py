"""The one writer of the catalog. It joins the config, the watched folders and what routes have saved."""

import threading
import time
import uuid
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from app.config import INGRESS, REGISTRY, Config, check_routers
from app.errors import InvalidRequest
from app.registry import adapter_folders as reading
from app.registry.catalog import Adapter, Catalog, Change
from app.registry.editing import Edit, as_generators
from app.registry.state_file import Saved


class Keeper:
    """Its methods use files, and may be called from any thread. `catalog` is only ever replaced."""

    def __init__(self, config: Config, state_dir: Path, revisions: Mapping[str, str | None]) -> None:
        self.catalog = Catalog()
        self._config, self._state_dir = config, state_dir
        self._lock = threading.Lock()
        self._saved = Saved.read(state_dir)
        self._configured = {
            name: reading.read(
                Adapter(base, origin="config", revision=revisions.get(own.source), **dict(own))
            )
            for base, generator in config.generators.items()
            for name, own in generator.adapters.items()
        }
        self._folders = [
            reading.WatchedFolder(base, generator.adapter_dir)
            for base, generator in config.generators.items()
            if generator.adapter_dir
        ]
        self.scan()

    def scan(self) -> None:
        with self._lock:
            for folder in self._folders:
                folder.scan()
            self._publish()

    def look_up(self, name: str) -> None:
        """Somebody has reason to think that the catalog is wrong about `name`."""
        if wait := self._read_again(name):
            time.sleep(wait)
            self._read_again(name)

    def inspect(self, adapter: Adapter) -> Adapter:
        """An adapter that a route wants to register, with its digest."""
        source = reading.permitted(adapter.source, self._config.generators[adapter.base])
        adapter = reading.read(replace(adapter, source=source))
        if adapter.error:
            raise InvalidRequest(adapter.error, "lora_path")
        return adapter

    def apply(self, change: Change) -> None:
        """When this returns the change is on disk. If it raises, nothing has changed."""
        with self._lock:
            saved = Edit(self._config, self.catalog, self._discovered(), self._saved).apply(change)
            saved.write(self._state_dir)
            self._saved = saved
            self._publish()

    def _read_again(self, name: str) -> float:
        with self._lock:
            waits = [folder.look_at(name) for folder in self._folders]
            for adapters in (self._saved.adapters, self._configured):
                if name in adapters:
                    adapters[name], wait = reading.read_at_rest(adapters[name])
                    waits.append(wait)
            if name in self.catalog.adapters or any(name in folder.adapters for folder in self._folders):
                self._publish()
        return max(waits, default=0)

    def _discovered(self) -> dict[str, Adapter]:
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
        routing = {name: own for name, own in saved.routing.items() if name in config.routers}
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
