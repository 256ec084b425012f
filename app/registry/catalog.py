"""The catalog of adapters, aliases and routes, and the changes that can be made to it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from app.config import Routing
from app.messages import AdapterFiles

AliasWeights = dict[str, float]  # each target's share of an alias's requests


@dataclass(frozen=True)
class AdapterEntry:
    """An adapter in the catalog: its generator, where its files are, and its settings."""

    base: str
    source: str
    origin: Literal["config", "adapter_dir", "route"]
    revision: str | None = None
    digest: str | None = None  # of its files, when they were last complete
    error: str | None = None  # why the files cannot be read at present
    system_prompt: str | None = None
    max_concurrent_requests: int | None = None

    @property
    def files(self) -> AdapterFiles | None:
        return AdapterFiles(self.base, self.source, self.revision, self.digest) if self.digest else None


@dataclass(frozen=True)
class Catalog:
    """A snapshot of everything that can change while the server runs. Each change gives a new `version`."""

    version: str = ""
    adapters: dict[str, AdapterEntry] = field(default_factory=dict)
    aliases: dict[str, AliasWeights] = field(default_factory=dict)
    loads: dict[str, int] = field(default_factory=dict)  # how many times each model was told to reload
    unloaded: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()
    routing: dict[str, Routing] = field(default_factory=dict)  # overrides of the config's, by router

    def desired_load_id(self, model: str) -> int | None:
        """The load that a model's replicas should serve, or None if it is unloaded. Each reload adds one."""
        return None if model in self.unloaded else self.loads.get(model, 0)

    def preloaded(self, model: str, preload: bool | list[str]) -> list[AdapterFiles]:
        """The adapters of a generator that its `preload` names and whose files are complete."""
        own = {name: each.files for name, each in self.adapters.items() if each.base == model and each.files}
        return [own[name] for name in (own if preload is True else preload or ()) if name in own]


@dataclass(frozen=True)
class RegisterAdapter:
    """A change that adds an adapter, or replaces one."""

    name: str
    adapter: AdapterEntry
    replace: bool


@dataclass(frozen=True)
class UnregisterAdapter:
    """A change that removes an adapter."""

    name: str


@dataclass(frozen=True)
class SetAlias:
    """A change that adds, replaces or removes an alias."""

    name: str
    targets: AliasWeights | None  # None removes it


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


Change = RegisterAdapter | UnregisterAdapter | SetAlias | SetLoaded | SetRouting
