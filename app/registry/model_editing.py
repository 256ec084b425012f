"""Applies the change of a model to the saved state."""

from app.config import (
    INGRESS,
    REGISTRY,
    AdapterHostConfig,
    GeneratorConfig,
    ModelConfig,
    RouterConfig,
    Routing,
)
from app.config.router import check_no_cycle
from app.errors import DependencyConflict, InvalidRequest, ModelNotFound
from app.registry import histories
from app.registry.catalog import ORIGINAL, Catalog
from app.registry.changes import SetModel
from app.registry.models import ServedModels
from app.registry.saved_state import LiveModel, SavedState

_ROUTER_WEIGHTS = ("source", "revision", "examples", "factory", "checkpoint")


def edit_model(models: ServedModels, catalog: Catalog, saved: SavedState, change: SetModel) -> None:
    """Add, replace or remove a model in `saved`. Its pushed versions stay, even if they cannot be served."""
    name, spec, old = change.name, change.spec, models.specs.get(change.name)
    if spec:
        _check_names(name, spec.config, catalog)
        _check_steering(name, spec.config)
    elif old is None:
        hint = " It is an adapter or an alias." if catalog.role(name) else ""
        raise ModelNotFound(f"There is no model '{name}' with a config of its own.{hint}", "name")
    wanted, configured = (
        (each.body, each.revisions) if each else (None, {})
        for each in (spec, models.configured.specs.get(name))
    )
    if wanted == configured:
        saved.models.pop(name, None)
    else:
        body, revisions = wanted
        saved.models[name] = LiveModel(body=body, revisions=revisions, replaces=models.configured.entry(name))
    saved.unloaded.discard(name)
    saved.loads[name] = saved.loads.get(name, 0) + change.reload

    def is_changed(*keys: str) -> bool:
        before, after = (each.body if each else {} for each in (old, spec))
        return any(before.get(key) != after.get(key) for key in ("kind", *keys))

    # Other routes can override these keys. The later edit wins.
    if is_changed("power_percent"):
        saved.power_percents.pop(name, None)
    if is_changed(*Routing.model_fields):
        saved.routing.pop(name, None)
    if spec and isinstance(spec.config, RouterConfig):
        if name in catalog.histories and is_changed(*_ROUTER_WEIGHTS):
            histories.promote(saved.histories[name], ORIGINAL)
        _check_routes(name, saved.routing.get(name, spec.config), models, saved)


def _check_names(name: str, model: ModelConfig, catalog: Catalog) -> None:
    """Check that the model and its adapters take no name from anything else."""
    adapters = list(model.adapters) if isinstance(model, AdapterHostConfig) else []
    if name in adapters or {INGRESS, REGISTRY} & {name, *adapters}:
        raise InvalidRequest(f"A name is used twice, or is the reserved '{INGRESS}' or '{REGISTRY}'.", "name")
    taken = [name] if name in catalog.aliases or catalog.base_of(name) else []
    taken += [
        each
        for each in adapters
        if each in catalog.specs or each in catalog.aliases or catalog.base_of(each) not in (None, name)
    ]
    if taken:
        raise DependencyConflict(f"The name '{taken[0]}' is taken. Remove what has it first.", "name")


def _check_steering(name: str, model: ModelConfig) -> None:
    try:
        if isinstance(model, GeneratorConfig):
            model.check_adapters_steering(name)
    except ValueError as error:
        raise InvalidRequest(f"{error}.", "adapters") from None


def _check_routes(name: str, routing: Routing, models: ServedModels, saved: SavedState) -> None:
    try:
        check_no_cycle(saved.route_targets(models.config) | {name: routing.targets})
    except ValueError as error:
        raise DependencyConflict(f"After this change, {error}.", "routes") from None
    history = saved.histories.get(name)
    version = history.versions.get(history.current or ORIGINAL) if history and not history.base else None
    if version and (missing := routing.routes.keys() - set(version.labels)):
        raise InvalidRequest(f"The current version of '{name}' has no label '{min(missing)}'.", "routes")
