"""Finds the aliases, routers and keys that name a model, an adapter or a version."""

from collections import defaultdict
from typing import Literal, NamedTuple

from app.config import Config
from app.registry.catalog import Catalog


class Reference(NamedTuple):
    """An alias or a router that sends requests to a name, or a key that is limited to it."""

    kind: Literal["alias", "router", "key"]
    name: str


def references(config: Config, catalog: Catalog) -> defaultdict[str, list[Reference]]:
    """Return what refers to each name, as it is written: `sql` and `sql@2` are two names. Keys come last."""
    routings = config.routers | catalog.routing
    targets = (
        {Reference("router", name): list(routing.targets) for name, routing in routings.items()}
        | {Reference("alias", name): list(weights) for name, weights in catalog.aliases.items()}
        | {Reference("key", k.name): list(k.models or ()) for k in catalog.keys.values() if not k.revoked}
    )
    found = defaultdict(list)
    for reference, names in targets.items():
        for name in names:
            found[name].append(reference)
    return found
