"""Tags for the state of a model, its versions, an alias or a key. A change with a stale one is refused."""

import hashlib

from app.config import unversioned
from app.config.spec import digest_of
from app.errors import Conflict
from app.registry.catalog import Catalog, TeamKey
from app.registry.changes import Conditional, RevokeKey, SetAlias, SetModel

ABSENT = "absent"  # the tag of anything that does not exist, or a name that was never pushed to


def versions_etag(catalog: Catalog, name: str) -> str:
    """It covers the aliases that name one of the versions too, because a rollback may move them."""
    if (history := catalog.histories.get(name)) is None:
        return ABSENT
    pinned = [
        (alias, target)
        for alias, weights in catalog.aliases.items()
        for target in weights
        if target != name == unversioned(target)
    ]
    return _tag((history.current, history.previous, sorted(history.versions), sorted(pinned)))


def alias_etag(catalog: Catalog, name: str) -> str:
    weights = catalog.aliases.get(name)
    return _tag({target: float(weight) for target, weight in weights.items()}) if weights else ABSENT


def model_etag(catalog: Catalog, name: str) -> str:
    return digest_of(catalog.specs[name].body) if name in catalog.specs else ABSENT


def key_etag(key: TeamKey | None) -> str:
    return _tag((key.digest, key.revoked)) if key else ABSENT


def check_etag(catalog: Catalog, change: Conditional) -> None:
    """Raise if the change was meant for another state than the present one."""
    match change:
        case SetAlias(name):
            present = alias_etag(catalog, name)
        case SetModel(name):
            present = model_etag(catalog, name)
        case RevokeKey(name):
            present = key_etag(next((key for key in catalog.keys.values() if key.name == name), None))
        case _:
            present = versions_etag(catalog, change.name)
    if change.etag not in (None, present):
        event = "exists already" if change.etag == ABSENT else "has changed since it was listed"
        raise Conflict(f"'{change.name}' {event}, so this was not done. Look at it again first.", "etag")


def _tag(state: object) -> str:
    return hashlib.sha256(repr(state).encode()).hexdigest()[:16]
