"""The changes that can be made to the catalog."""

from dataclasses import dataclass, field
from typing import Any

from app.config.spec import ModelSpec
from app.registry.catalog import AdapterEntry, AliasWeights, PauseMode, TeamKey, Version


@dataclass(frozen=True)
class Conditional:
    """A change that can be limited to the state of `name` that its sender saw."""

    name: str
    etag: str | None = field(default=None, kw_only=True)  # of that state; None for any


@dataclass(frozen=True)
class RegisterAdapter:
    """A change that adds an adapter from a path or the hub, or replaces one."""

    name: str
    adapter: AdapterEntry
    replace: bool


@dataclass(frozen=True)
class UnregisterAdapter(Conditional):
    """A change that removes an adapter."""

    delete_versions: bool = False  # otherwise those that were pushed stay, and none is current


@dataclass(frozen=True)
class AddVersion:
    """A change that records a pushed version of an adapter or a router."""

    name: str
    base: str | None  # None for a router
    version: Version
    promote: bool  # whether it becomes the current one


@dataclass(frozen=True)
class SetVersion(Conditional):
    """A change that makes a version the current one."""

    number: int | None  # None: the one that was current before
    move_aliases: bool = False  # from the version that is replaced to this one


@dataclass(frozen=True)
class IgnoreBaseMismatch(Conditional):
    """A change that lets a version be served on its generator's present model, whatever it was made for."""

    number: int


@dataclass(frozen=True)
class PruneVersions(Conditional):
    """A change that deletes the versions in `numbers`, or else the unused ones but for the newest `keep`."""

    keep: int
    numbers: tuple[int, ...] = ()
    # The registry adds the versions that batches' lines wait for.
    in_batches: frozenset[str] = frozenset()


@dataclass(frozen=True)
class SetAlias(Conditional):
    """A change that adds, replaces or removes an alias."""

    targets: AliasWeights | None  # None removes it
    mix_vector_spaces: bool = False  # whether they may be embedders whose vectors cannot be compared


@dataclass(frozen=True)
class SetModel(Conditional):
    """A change that adds, replaces or removes a model."""

    spec: ModelSpec | None  # None removes it
    reload: bool = False  # loads it again even if its spec is the same


@dataclass(frozen=True)
class SetLoaded:
    """A change that loads, reloads or unloads a model."""

    model: str
    loaded: bool


@dataclass(frozen=True)
class SetRouting:
    """A change to a router's routes or threshold."""

    router: str
    keys: dict[str, Any] | None  # of a Routing; those left out stay. None goes back to the config


@dataclass(frozen=True)
class SetPower:
    """A change to the share of time that a generator may compute."""

    generator: str
    percent: int | None  # None goes back to the config


@dataclass(frozen=True)
class SetPause:
    """A change that pauses or resumes some generators."""

    generators: tuple[str, ...]
    mode: PauseMode | None  # None resumes them
    timeout_s: float = 0  # after which they resume by themselves


@dataclass(frozen=True)
class ResetPrefixCache:
    """A change that makes later requests miss all that some generators have cached."""

    generators: tuple[str, ...]


@dataclass(frozen=True)
class AddKey:
    """A change that adds a team's key."""

    key: TeamKey


@dataclass(frozen=True)
class RevokeKey(Conditional):
    """A change that revokes a team's key. Unless it is purged, it stays listed and keys stay required."""

    purge: bool = False


VersionChange = AddVersion | SetVersion | IgnoreBaseMismatch | PruneVersions
UnsavedChange = SetPause | ResetPrefixCache  # a restart of the registry undoes these
Change = (
    RegisterAdapter
    | UnregisterAdapter
    | VersionChange
    | SetAlias
    | SetModel
    | SetLoaded
    | SetRouting
    | SetPower
    | UnsavedChange
    | AddKey
    | RevokeKey
)
