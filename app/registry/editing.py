"""Validates and applies changes to the saved state. Nothing here reads or writes a file."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from app.config import INGRESS, REGISTRY, Config, Routing, check_routers
from app.errors import InvalidRequest, ModelNotFound
from app.registry.catalog import (
    AdapterEntry,
    AliasWeights,
    Catalog,
    Change,
    RegisterAdapter,
    SetAlias,
    SetLoaded,
    SetRouting,
    UnregisterAdapter,
)
from app.registry.state_file import SavedState


def as_generators(routers: Mapping[str, set[str]]) -> dict[str, str]:
    """Give every route target the role of a generator, so that `check_routers` finds only cycles."""
    return {name: "generator" for targets in routers.values() for name in targets}


class StateEditor:
    """Applies a change to a copy of `saved`. `discovered` holds the config's and the folders' adapters."""

    def __init__(
        self, config: Config, catalog: Catalog, discovered: dict[str, AdapterEntry], saved: SavedState
    ) -> None:
        self._config, self._catalog, self._discovered = config, catalog, discovered
        self._saved = saved.model_copy(deep=True)

    def apply(self, change: Change) -> SavedState:
        match change:
            case RegisterAdapter():
                self._register(change)
            case UnregisterAdapter(name):
                self._unregister(name)
            case SetAlias(name, targets):
                self._set_alias(name, targets)
            case SetLoaded(model, loaded):
                self._set_loaded(model, loaded)
            case SetRouting(router, keys):
                self._set_routing(router, keys)
        return self._saved

    def _register(self, change: RegisterAdapter) -> None:
        name, previous = change.name, self._catalog.adapters.get(change.name)
        if previous is None:
            self._check_free(name, "lora_name")
        elif previous.base != change.adapter.base:
            raise InvalidRequest(
                f"'{name}' is an adapter of '{previous.base}'. Unload it first.", "lora_name"
            )
        elif not change.replace and previous.digest not in (None, change.adapter.digest):
            raise InvalidRequest(
                f"'{name}' is loaded already. Set 'load_inplace' to replace it.", "lora_name"
            )
        self._saved.adapters[name] = change.adapter
        self._saved.removed.pop(name, None)

    def _unregister(self, name: str) -> None:
        if name not in self._catalog.adapters:
            raise ModelNotFound(f"There is no adapter '{name}'.", "lora_name")
        self._check_unused(name, "lora_name")
        self._saved.adapters.pop(name, None)
        if discovered := self._discovered.get(name):
            self._saved.removed[name] = discovered.digest

    def _set_alias(self, name: str, targets: AliasWeights | None) -> None:
        if targets is None:
            if name not in self._catalog.aliases:
                raise ModelNotFound(f"There is no alias '{name}'.", "name")
            self._check_unused(name, "name")
        else:
            if name not in self._catalog.aliases:
                self._check_free(name, "name")
            kinds = set(map(self._kind, [*targets, *self._existing(self._catalog.aliases.get(name, {}))]))
            if len(kinds) > 1 or "router" in kinds:
                raise InvalidRequest(
                    "An alias's targets must be and stay of one kind, and no routers.", "targets"
                )
        self._saved.aliases[name] = targets
        if targets is None and name not in self._config.aliases:
            del self._saved.aliases[name]

    def _set_loaded(self, model: str, loaded: bool) -> None:
        if model not in self._config.models:
            raise ModelNotFound(
                f"'{model}' is none of the config's {', '.join(self._config.models)}.", "model"
            )
        if loaded:
            self._saved.unloaded.discard(model)
            self._saved.loads[model] = self._saved.loads.get(model, 0) + 1
        else:
            self._saved.unloaded.add(model)

    def _set_routing(self, router: str, keys: dict[str, Any] | None) -> None:
        if router not in self._config.routers:
            raise ModelNotFound(f"There is no router '{router}'.", "name")
        previous = self._saved.routing.pop(router, self._config.routers[router])
        try:
            if keys is not None:
                kept = {key: getattr(previous, key) for key in Routing.model_fields}
                self._saved.routing[router] = Routing.model_validate(kept | keys)
            routers = self._saved.route_targets(self._config)
            roles = as_generators(routers) | dict.fromkeys(routers, "router")
            check_routers(routers, roles | {name: self._kind_behind(name) for name in routers[router]})
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "routes"
            raise InvalidRequest(
                f"'{where}': {problem['msg'].removeprefix('Value error, ')}.", where
            ) from None
        except ValueError as error:
            raise InvalidRequest(f"{error}.", "routes") from None

    def _kind_behind(self, name: str) -> str:
        return self._kind(next(iter(self._catalog.aliases.get(name, [name]))))

    def _existing(self, targets: AliasWeights) -> list[str]:
        return [name for name in targets if name in self._catalog.adapters or name in self._config.models]

    def _kind(self, target: str) -> str:
        adapter = self._catalog.adapters.get(target)
        if model := self._config.models.get(adapter.base if adapter else target):
            return model.role
        raise InvalidRequest(f"The target '{target}' is no model or adapter.", "targets")

    def _check_free(self, name: str, param: str) -> None:
        if name in {INGRESS, REGISTRY, *self._config.models, *self._catalog.adapters, *self._catalog.aliases}:
            raise InvalidRequest(f"The name '{name}' is taken.", param)

    def _check_unused(self, name: str, param: str) -> None:
        routers = self._saved.route_targets(self._config)
        if users := [user for user, targets in (routers | self._catalog.aliases).items() if name in targets]:
            raise InvalidRequest(f"'{name}' is a target of '{users[0]}'. Change that first.", param)
