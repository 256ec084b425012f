"""Finds the aliases, routers and keys that name a model, an adapter or a version."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from app.config import MIXES_SPACES, Config, Routing
from app.errors import DependencyConflict
from app.registry.catalog import Catalog


class Reference(NamedTuple):
    """An alias or a router that sends requests to a name, or a key that is limited to it."""

    kind: Literal["alias", "router", "key"]
    name: str


def references(config: Config, catalog: Catalog) -> defaultdict[str, list[Reference]]:
    """Return what refers to each name, as it is written: `sql` and `sql@2` are two names. Keys come last."""
    routings = config.routers | catalog.routing
    targets = (
        {
            Reference("router", name): [*routing.targets, *_classifier(config, name)]
            for name, routing in routings.items()
        }
        | {Reference("alias", name): list(weights) for name, weights in catalog.aliases.items()}
        | {Reference("key", k.name): list(k.models or ()) for k in catalog.keys.values() if not k.revoked}
    )
    found = defaultdict(list)
    for reference, names in targets.items():
        for name in names:
            found[name].append(reference)
    return found


def _classifier(config: Config, name: str) -> list[str]:
    """Return the name that decides for a router, if it is one and has a `classifier`."""
    router = config.routers.get(name)
    return [router.classifier] if router and router.classifier else []


def check_dependencies(before: Catalog, after: Catalog) -> None:
    """Raise if a change of models would leave a router or an alias with a target that it cannot use."""
    known = set(_broken_references(before))
    for problem in _broken_references(after):
        if problem not in known:
            raise DependencyConflict(f"After this change, {problem}. Change that first.")


def _broken_references(catalog: Catalog) -> Iterator[str]:
    config = catalog.config
    assert config
    routings = config.routers | catalog.routing
    for target, referrers in references(config, catalog).items():
        role = catalog.role(target)
        for kind, name in referrers:
            if kind != "key" and role is None:
                yield f"the {kind} '{name}' would send requests to '{target}', which is no model"
            elif kind == "router" and target in _classifier(config, name):
                if role in ("embedder", "generator") or _classifier(config, target):
                    yield f"the classifier of '{name}' would be '{target}', which does not classify"
            elif kind == "router" and role != "generator" and not routings.get(target, Routing()).targets:
                yield f"'{name}' would route to '{target}', which cannot generate text"
    for alias, targets in catalog.aliases.items():
        roles = set(map(catalog.role, targets)) - {None}
        if len(roles) > 1 or "router" in roles:
            yield f"the targets of the alias '{alias}' would be of several kinds, or routers"
        if alias not in config.mixed_vector_aliases and catalog.mixes_spaces(targets):
            yield f"the alias '{alias}' {MIXES_SPACES}"
    for name, routing in routings.items():
        try:
            config.check_route_steering(name, routing)
        except ValueError as error:
            yield str(error)
