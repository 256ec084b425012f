"""Builds the catalog from the served models and the saved state."""

from dataclasses import replace

from app.config import INGRESS, MIXES_SPACES, REGISTRY, Config, Routing
from app.config.router import check_no_cycle
from app.registry.catalog import ORIGINAL, AdapterEntry, Catalog, History
from app.registry.models import ServedModels
from app.registry.saved_state import SavedState
from app.registry.versions import INCOMPLETE, VersionStore


def build_catalog(models: ServedModels, saved: SavedState, files: VersionStore) -> Catalog:
    """Return a catalog without a `version`. What is saved but does not fit the models is left out of it."""
    config = models.config
    hosts, taken = config.adapter_hosts, {INGRESS, REGISTRY, *config.models}
    aliases = {name: to for name, to in (config.aliases | saved.aliases).items() if to and name not in taken}
    taken |= aliases.keys()

    found = {n: a for n, a in models.adapters.all.items() if saved.removed.get(n, "") != a.digest}
    found |= saved.adapters
    originals = {n: a for n, a in found.items() if n not in taken and a.base in hosts}
    histories = {n: each for n, each in saved.histories.items() if _fits(n, each, config, taken, originals)}
    versions = {f"{name}@{ORIGINAL}": originals[name] for name in histories if name in originals} | {
        f"{name}@{number}": files.adapter_entry(history.base, version)
        for name, history in histories.items()
        if history.base
        for number, version in history.versions.items()
    }
    adapters = {name: adapter for name, adapter in originals.items() if name not in histories}
    adapters |= {n: versions[key] for n, h in histories.items() if (key := f"{n}@{h.current}") in versions}

    specs = dict(models.specs)
    for name, history in histories.items():
        if history.current and not history.base:
            folder = files.folder_of(history.versions[history.current].digest)
            specs[name] = replace(specs[name], pushed_folder=str(folder))
    routing, routing_warnings = _saved_routing(models, saved)

    unserved = [adapter for name, adapter in found.items() if name not in originals] + models.adapters.hidden
    warnings = [
        *models.adapters.warnings,
        *(f"{a.source} is not served: its name is taken, or its generator is gone." for a in unserved),
        *(
            f"The pushed versions of '{name}' are not served: they do not fit this config."
            for name in sorted(saved.histories.keys() - histories.keys())
        ),
        *(f"'{n}' cannot be served. {why}" for n, a in adapters.items() if (why := models.bases.mismatch(a))),
        *(
            f"'{name}@{number}' cannot be served. {INCOMPLETE}"
            for name, history in histories.items()
            for number, version in history.versions.items()
            if version.digest in files.incomplete
        ),
        *routing_warnings,
    ]
    catalog = Catalog(
        adapters=adapters,
        aliases=aliases,
        loads=saved.loads,
        unloaded=frozenset(saved.unloaded),
        warnings=tuple(warnings),
        routing=routing,
        histories=histories,
        adapter_versions=versions,
        keys={key.digest: key for key in saved.keys.values()},
        power_percents={
            name: saved.power_percents.get(name, generator.power_percent)
            for name, generator in config.generators.items()
        },
        config=config,
        specs=specs,
        live_models=frozenset(models.changes),
        removed_models={n: each.public_body for n, each in models.configured.specs.items() if n not in specs},
    )
    return _without_mixed_aliases(
        catalog, config.aliases.keys() - saved.aliases.keys() - {*config.mixed_vector_aliases}
    )


def _without_mixed_aliases(catalog: Catalog, names: set[str]) -> Catalog:
    """Leave out those of some aliases whose adapters have turned out to be of different vector spaces."""
    mixed = sorted(name for name in names if catalog.mixes_spaces(catalog.aliases.get(name, {})))
    warnings = [f"'{name}' is not served: it {MIXES_SPACES}. See `mixed_vector_aliases`." for name in mixed]
    aliases = {name: weights for name, weights in catalog.aliases.items() if name not in mixed}
    return replace(catalog, aliases=aliases, warnings=(*catalog.warnings, *warnings))


def _fits(
    name: str, history: History, config: Config, taken: set[str], originals: dict[str, AdapterEntry]
) -> bool:
    """Return whether the router or the base model that some versions were pushed to is still there."""
    if history.base is None:
        return name in config.routers
    same_base = name not in originals or originals[name].base == history.base
    return history.base in config.adapter_hosts and name not in taken and same_base


def _saved_routing(models: ServedModels, saved: SavedState) -> tuple[dict[str, Routing], list[str]]:
    """Return the routes that replace a router's own, and a warning if the config has made them a cycle."""
    routers = models.config.routers
    try:
        check_no_cycle(saved.route_targets(models.config))
    except ValueError as error:
        unused = {name: Routing() for name in routers if name in models.changes}
        return unused, [f"The saved routes are not used: with this config, {error}."]
    return {name: routing for name, routing in saved.routing.items() if name in routers}, []
