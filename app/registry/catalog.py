"""The catalog as its readers see it, and the changes that they may ask for."""

from dataclasses import dataclass, field
from typing import Any, Literal

from app.config import Routing
from app.messages import AdapterFiles

Weights = dict[str, float]  # of an alias's targets


@dataclass(frozen=True)
class Adapter:
    base: str
    source: str
    origin: Literal["config", "adapter_dir", "route"]
    revision: str | None = None
    digest: str | None = None  # of its files, when they were last whole
    error: str | None = None  # why they are not now
    system_prompt: str | None = None
    max_concurrent_requests: int | None = None

    @property
    def files(self) -> AdapterFiles | None:
        return AdapterFiles(self.base, self.source, self.revision, self.digest) if self.digest else None


@dataclass(frozen=True)
class Catalog:
    version: str = ""
    adapters: dict[str, Adapter] = field(default_factory=dict)
    aliases: dict[str, Weights] = field(default_factory=dict)
    loads: dict[str, int] = field(default_factory=dict)  # how often each model was told to load again
    unloaded: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()
    routing: dict[str, Routing] = field(default_factory=dict)  # in place of the config's

    def wanted_load(self, model: str) -> int | None:
        """The load that the model's replicas should be serving; None for none."""
        return None if model in self.unloaded else self.loads.get(model, 0)

    def preloaded(self, model: str, preload: bool | list[str]) -> list[AdapterFiles]:
        """Of a generator's adapters, those that its `preload` names and whose files are whole."""
        own = {name: each.files for name, each in self.adapters.items() if each.base == model and each.files}
        return [own[name] for name in (own if preload is True else preload or ()) if name in own]


@dataclass(frozen=True)
class Register:
    name: str
    adapter: Adapter
    replace: bool


@dataclass(frozen=True)
class Unregister:
    name: str


@dataclass(frozen=True)
class SetAlias:
    name: str
    targets: Weights | None  # None removes it


@dataclass(frozen=True)
class SetLoaded:
    model: str
    loaded: bool


@dataclass(frozen=True)
class SetRouting:
    router: str
    keys: dict[str, Any] | None  # of a Routing; those left out stay. None goes back to the config


Change = Register | Unregister | SetAlias | SetLoaded | SetRouting
