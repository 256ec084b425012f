"""The one writer of the catalog. It joins the config, the watched folders and what routes have saved."""

import threading
import time
import uuid
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from app.catalog import reading
from app.catalog.entries import (
    Adapter,
    Catalog,
    Change,
    Register,
    SetAlias,
    SetLoaded,
    SetRouting,
    Unregister,
    Weights,
)
from app.catalog.saved import Saved
from app.config import INGRESS, REGISTRY, Config, Routing, check_routers
from app.errors import InvalidRequest, ModelNotFound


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
            saved = self._saved.model_copy(deep=True)
            match change:
                case Register():
                    self._register(saved, change)
                case Unregister(name):
                    self._unregister(saved, name)
                case SetAlias(name, targets):
                    self._set_alias(saved, name, targets)
                case SetLoaded(model, loaded):
                    self._set_loaded(saved, model, loaded)
                case SetRouting(router, keys):
                    self._set_routing(saved, router, keys)
            saved.write(self._state_dir)
            self._saved = saved
            self._publish()

    def _register(self, saved: Saved, change: Register) -> None:
        name, before = change.name, self.catalog.adapters.get(change.name)
        if before is None:
            self._check_free(name, "lora_name")
        elif before.base != change.adapter.base:
            raise InvalidRequest(f"'{name}' is an adapter of '{before.base}'. Unload it first.", "lora_name")
        elif not change.replace and before.digest not in (None, change.adapter.digest):
            raise InvalidRequest(
                f"'{name}' is loaded already. Set 'load_inplace' to replace it.", "lora_name"
            )
        saved.adapters[name] = change.adapter
        saved.removed.pop(name, None)

    def _unregister(self, saved: Saved, name: str) -> None:
        if name not in self.catalog.adapters:
            raise ModelNotFound(f"There is no adapter '{name}'.", "lora_name")
        self._check_unused(name, "lora_name")
        saved.adapters.pop(name, None)
        if beneath := self._discovered().get(name):
            saved.removed[name] = beneath.digest

    def _set_alias(self, saved: Saved, name: str, targets: Weights | None) -> None:
        if targets is None:
            if name not in self.catalog.aliases:
                raise ModelNotFound(f"There is no alias '{name}'.", "name")
            self._check_unused(name, "name")
        else:
            if name not in self.catalog.aliases:
                self._check_free(name, "name")
            kinds = {
                self._kind(target) for target in [*targets, *self._live(self.catalog.aliases.get(name, {}))]
            }
            if len(kinds) > 1 or "router" in kinds:
                raise InvalidRequest(
                    "An alias's targets must be and stay of one kind, and no routers.", "targets"
                )
        saved.aliases[name] = targets
        if targets is None and name not in self._config.aliases:
            del saved.aliases[name]

    def _set_loaded(self, saved: Saved, model: str, loaded: bool) -> None:
        if model not in self._config.models:
            raise ModelNotFound(
                f"'{model}' is none of the config's {', '.join(self._config.models)}.", "model"
            )
        if loaded:
            saved.unloaded.discard(model)
            saved.loads[model] = saved.loads.get(model, 0) + 1
        else:
            saved.unloaded.add(model)

    def _set_routing(self, saved: Saved, router: str, keys: dict[str, Any] | None) -> None:
        if router not in self._config.routers:
            raise ModelNotFound(f"There is no router '{router}'.", "name")
        before = saved.routing.pop(router, self._config.routers[router])
        try:
            if keys is not None:
                kept = {key: getattr(before, key) for key in Routing.model_fields}
                saved.routing[router] = Routing.model_validate(kept | keys)
            routers = self._route_targets(saved)
            roles = dict.fromkeys(self._all_targets(saved), "generator") | dict.fromkeys(routers, "router")
            check_routers(routers, roles | {name: self._kind_behind(name) for name in routers[router]})
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "routes"
            raise InvalidRequest(
                f"'{where}': {problem['msg'].removeprefix('Value error, ')}.", where
            ) from None
        except ValueError as error:
            raise InvalidRequest(f"{error}.", "routes") from None

    def _route_targets(self, saved: Saved) -> dict[str, set[str]]:
        return {
            name: saved.routing.get(name, router).targets for name, router in self._config.routers.items()
        }

    def _all_targets(self, saved: Saved) -> set[str]:
        return {name for targets in self._route_targets(saved).values() for name in targets}

    def _kind_behind(self, name: str) -> str:
        return self._kind(next(iter(self.catalog.aliases.get(name, [name]))))

    def _live(self, targets: Weights) -> list[str]:
        return [name for name in targets if name in self.catalog.adapters or name in self._config.models]

    def _kind(self, target: str) -> str:
        adapter = self.catalog.adapters.get(target)
        if model := self._config.models.get(adapter.base if adapter else target):
            return model.role
        raise InvalidRequest(f"The target '{target}' is no model or adapter.", "targets")

    def _check_free(self, name: str, param: str) -> None:
        if name in {INGRESS, REGISTRY, *self._config.models, *self.catalog.adapters, *self.catalog.aliases}:
            raise InvalidRequest(f"The name '{name}' is taken.", param)

    def _check_unused(self, name: str, param: str) -> None:
        routers = self._route_targets(self._saved)
        if users := [user for user, targets in (routers | self.catalog.aliases).items() if name in targets]:
            raise InvalidRequest(f"'{name}' is a target of '{users[0]}'. Change that first.", param)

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
        try:
            check_routers(self._route_targets(saved), dict.fromkeys(self._all_targets(saved), "generator"))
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
