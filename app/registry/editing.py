"""Validates and applies changes to the saved state. Nothing here reads or writes a file."""

import time
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from app.config import INGRESS, MIXES_SPACES, REGISTRY, Routing, check_routers, unversioned
from app.errors import InvalidRequest, ModelNotFound, NotFound
from app.registry import histories
from app.registry.catalog import ORIGINAL, AliasWeights, Catalog, History, TeamKey, Version
from app.registry.changes import (
    AddKey,
    AddVersion,
    Change,
    Conditional,
    IgnoreBaseMismatch,
    PruneVersions,
    RegisterAdapter,
    RevokeKey,
    SetAlias,
    SetLoaded,
    SetModel,
    SetPower,
    SetRouting,
    SetVersion,
    UnregisterAdapter,
)
from app.registry.etags import check_etag
from app.registry.model_editing import edit_model
from app.registry.models import ServedModels
from app.registry.references import references
from app.registry.saved_state import SavedState


class StateEditor:
    """Applies a change to a copy of `saved`."""

    def __init__(self, models: ServedModels, catalog: Catalog, saved: SavedState) -> None:
        self._models, self._config, self._catalog = models, models.config, catalog
        self._saved = saved.model_copy(deep=True)

    def apply(self, change: Change) -> SavedState:
        if isinstance(change, Conditional):
            check_etag(self._catalog, change)
        match change:
            case RegisterAdapter():
                self._register(change)
            case UnregisterAdapter(name, delete_versions):
                self._unregister(name, delete_versions)
            case AddVersion():
                self._add_version(change)
            case SetVersion():
                self._set_version(change)
            case IgnoreBaseMismatch(name, number):
                histories.ignore_base_mismatch(name, self._history(name), number)
            case PruneVersions(name):
                histories.prune(self._history(name), change, self._uses(change))
            case SetAlias(name, targets, mix_vector_spaces):
                self._set_alias(name, targets, mix_vector_spaces or name in self._config.mixed_vector_aliases)
            case SetModel():
                edit_model(self._models, self._catalog, self._saved, change)
            case SetLoaded(model, loaded):
                self._set_loaded(model, loaded)
            case SetRouting(router, keys):
                self._set_routing(router, keys)
            case SetPower(generator, percent):
                self._set_power(generator, percent)
            case AddKey(key):
                self._add_key(key)
            case RevokeKey(name, purge):
                self._revoke_key(name, purge)
        return self._saved

    def _register(self, change: RegisterAdapter) -> None:
        name, previous = change.name, self._catalog.adapters.get(change.name)
        self._check_base(name, change.adapter.base, "lora_name")
        self._check_same_kind(name, change.adapter.kind, "lora_path")
        if previous and not change.replace and previous.digest not in (None, change.adapter.digest):
            raise InvalidRequest(
                f"'{name}' is loaded already. Set 'load_inplace' to replace it.", "lora_name"
            )
        self._saved.adapters[name] = change.adapter
        self._saved.removed.pop(name, None)
        if name in self._catalog.histories:
            histories.promote(self._saved.histories[name], ORIGINAL)

    def _unregister(self, name: str, delete_versions: bool) -> None:
        if delete_versions and name in self._saved.histories.keys() - self._catalog.histories.keys():
            del self._saved.histories[name]  # they do not fit the config, and are not served
            return
        if not (self._catalog.base_of(name) if delete_versions else self._catalog.adapter(name)):
            raise ModelNotFound(f"There is no adapter '{name}'.", "lora_name")
        self._check_unused(name, "lora_name")
        self._saved.adapters.pop(name, None)
        if delete_versions:
            self._saved.histories.pop(name, None)
        elif name in self._catalog.histories:
            histories.withdraw(self._saved.histories[name])
        if discovered := self._models.adapters.all.get(name):
            self._saved.removed[name] = discovered.digest

    def _add_version(self, change: AddVersion) -> None:
        name, saved = change.name, self._saved
        if change.base:
            self._check_base(name, change.base, "name")
            self._check_same_kind(name, change.version.kind, "files")
        elif change.promote:
            self._check_labels(name, change.version, "files")
        if name in saved.histories and name not in self._catalog.histories:
            raise InvalidRequest(
                f"'{name}' has versions from when the config had other models. Remove it first.", "name"
            )
        has_original = name in self._catalog.adapters or name in self._config.routers
        history = saved.histories.setdefault(name, History(change.base, ORIGINAL if has_original else None))
        if (number := histories.number_of(history, change.version)) is None:
            number = saved.last_versions[name] = saved.last_versions.get(name, 0) + 1
        # Pushing the same files again renews what is recorded about their base model and their fingerprint.
        created = history.versions.get(number, change.version).created
        history.versions[number] = replace(change.version, created=created)
        if change.promote:
            histories.promote(history, number)

    def _set_version(self, change: SetVersion) -> None:
        name, number, history = change.name, change.number, self._history(change.name)
        replaced = history.current
        if number is None:
            histories.roll_back(name, history)
        else:
            if number != ORIGINAL:
                histories.check_exists(name, history, number, "version")
            histories.promote(history, number)
        if not history.base and history.current:
            self._check_labels(name, history.versions[history.current], "version")
        if history.base and history.current == ORIGINAL:
            original = self._catalog.adapter(f"{name}@{ORIGINAL}")
            if cause := original.error if original else "It has none but those that were pushed.":
                raise InvalidRequest(f"Version {ORIGINAL} of '{name}' cannot be served. {cause}", "version")
        if change.move_aliases and replaced != history.current:
            self._move_aliases(f"{name}@{replaced}", f"{name}@{history.current}")

    def _move_aliases(self, old: str, new: str) -> None:
        """Give the share that `old` has of each alias to `new`."""
        for alias, weights in self._catalog.aliases.items():
            if old in weights:
                others = {target: weight for target, weight in weights.items() if target != old}
                self._saved.aliases[alias] = others | {new: weights[old] + weights.get(new, 0)}

    def _check_labels(self, router: str, version: Version, param: str) -> None:
        routes = self._catalog.routing.get(router, self._config.routers[router]).routes
        if missing := sorted(routes.keys() - set(version.labels)):
            message = f"That version has no label '{missing[0]}', which '{router}' has a route for."
            raise InvalidRequest(f"{message} Change its routes first.", param)

    def _history(self, name: str) -> History:
        if name not in self._catalog.histories:
            raise InvalidRequest(f"No version of '{name}' has been pushed.", "name")
        return self._saved.histories[name]

    def _add_key(self, key: TeamKey) -> None:
        if (existing := self._saved.keys.get(key.name)) and not existing.revoked:
            raise InvalidRequest(f"There is a key '{key.name}' already. Revoke it first.", "name")
        self._saved.keys[key.name] = key

    def _revoke_key(self, name: str, purge: bool) -> None:
        if (key := self._saved.keys.get(name)) is None:
            raise NotFound(f"There is no key '{name}'.", "name")
        self._saved.keys[name] = replace(key, revoked=key.revoked or int(time.time()))
        if purge:
            del self._saved.keys[name]

    def _set_alias(self, name: str, targets: AliasWeights | None, may_mix: bool) -> None:
        if targets is None:
            if name not in self._catalog.aliases:
                raise ModelNotFound(f"There is no alias '{name}'.", "name")
            self._check_unused(name, "name")
        else:
            if name not in self._catalog.aliases:
                self._check_free(name, "name")
            if nested := targets.keys() & self._catalog.aliases.keys():
                raise InvalidRequest(f"The target '{min(nested)}' is no model or adapter.", "targets")
            kinds = {*map(self._kind, targets), *map(self._catalog.role, self._catalog.aliases.get(name, ()))}
            kinds.discard(None)
            if len(kinds) > 1 or "router" in kinds:
                raise InvalidRequest(
                    "An alias's targets must be and stay of one kind, and no routers.", "targets"
                )
            if self._catalog.mixes_spaces(targets) and not may_mix:
                message = f"'{name}' {MIXES_SPACES}. To allow that, set 'mix_vector_spaces'."
                raise InvalidRequest(message, "mix_vector_spaces")
        self._saved.aliases[name] = targets
        if targets is None and name not in self._config.aliases:
            del self._saved.aliases[name]

    def _set_loaded(self, model: str, loaded: bool) -> None:
        if model not in self._config.models:
            raise ModelNotFound(
                f"'{model}' is none of the models: {', '.join(self._config.models)}.", "model"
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
                self._config.check_route_steering(router, self._saved.routing[router])
            routers = self._saved.route_targets(self._config)
            # Only the changed routes are checked. Those of other routers may wait for an adapter.
            roles = {name: "generator" for targets in routers.values() for name in targets}
            roles |= dict.fromkeys(routers, "router")
            check_routers(routers, roles | {name: self._kind(name) for name in routers[router]})
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "routes"
            raise InvalidRequest(
                f"'{where}': {problem['msg'].removeprefix('Value error, ')}.", where
            ) from None
        except ValueError as error:
            raise InvalidRequest(f"{error}.", "routes") from None

    def _set_power(self, generator: str, percent: int | None) -> None:
        if generator not in self._config.generators:
            generators = list(self._config.generators)
            raise ModelNotFound(f"'{generator}' is none of the generators: {generators}.", "name")
        if percent is None:
            self._saved.power_percents.pop(generator, None)
        else:
            self._saved.power_percents[generator] = percent

    def _kind(self, target: str) -> str:
        if role := self._catalog.role(target):
            return role
        raise InvalidRequest(f"The target '{target}' is no model or adapter.", "targets")

    def _check_base(self, name: str, base: str, param: str) -> None:
        """Check that `name` is free, or is an adapter of `base`."""
        if (known := self._catalog.base_of(name)) is None:
            self._check_free(name, param)
        elif known != base:
            raise InvalidRequest(f"'{name}' is an adapter of '{known}'. Unload it first.", param)

    def _check_same_kind(self, name: str, kind: str | None, param: str) -> None:
        """Check that new files do what the adapter does now, which its clients and aliases rely on."""
        current = self._catalog.adapter(name)
        if current and current.kind and kind not in (None, current.kind):
            message = f"'{name}' is of kind '{current.kind}', and these files are of kind '{kind}'."
            raise InvalidRequest(f"{message} Give them another name.", param)

    def _check_free(self, name: str, param: str) -> None:
        catalog = self._catalog
        if name in {INGRESS, REGISTRY, *self._config.models, *catalog.aliases} or catalog.base_of(name):
            raise InvalidRequest(f"The name '{name}' is taken.", param)

    def _check_unused(self, name: str, param: str) -> None:
        for target, [first, *_] in references(self._config, self._catalog).items():
            if unversioned(target) == name and first.kind != "key":
                raise InvalidRequest(f"'{target}' is a target of '{first.name}'. Change that first.", param)

    def _uses(self, change: PruneVersions) -> dict[str, str]:
        """What needs each name: a batch, a key, an alias or a route."""
        return dict.fromkeys(change.in_batches, "the model of an unfinished batch") | {
            target: f"a model of the key '{first.name}'"
            if first.kind == "key"
            else f"a target of '{first.name}'"
            for target, [first, *_] in references(self._config, self._catalog).items()
        }
