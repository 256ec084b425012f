"""The catalog: the models, adapters, versions, aliases, routes and keys that the server has at present."""

from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Literal

from pydantic import AfterValidator

from app.config import Config, Routing, unversioned
from app.config.spec import Body, ModelSpec
from app.messages import AdapterFiles, BaseIdentity
from app.sources.encoder_adapters import AdapterKind

AliasWeights = dict[str, float]  # each target's share of an alias's requests
PauseMode = Literal["abort", "wait", "keep"]  # whether running generations fail, finish or are held
ORIGINAL = 0  # the number of the version that was not pushed: the config's, a folder's or a route's


@cache
def interned(base: BaseIdentity) -> BaseIdentity:
    """Return one object for all equal ones, so that a catalog that is sent holds each only once."""
    return base


RecordedBase = Annotated[BaseIdentity, AfterValidator(interned)]


@dataclass(frozen=True)
class AdapterEntry:
    """An adapter in the catalog: its base model, where its files are, and its settings."""

    base: str
    source: str
    origin: Literal["config", "adapter_dir", "route", "push"]
    revision: str | None = None
    digest: str | None = None  # of its files, when they were last complete
    error: str | None = None  # why the files cannot be read at present
    system_prompt: str | None = None
    max_concurrent_requests: int | None = None
    ignore_base_mismatch: bool = False
    recorded_base: RecordedBase | None = None  # of one that a route added, as it outlasts the config
    kind: AdapterKind | None = None  # as its files say; None if it does what its base does

    @property
    def files(self) -> AdapterFiles | None:
        if not self.digest:
            return None
        location = self.base, self.source, self.revision, self.digest, self.origin == "push"
        return AdapterFiles(*location, self.ignore_base_mismatch, self.recorded_base)


@dataclass(frozen=True)
class Version:
    """One pushed version of an adapter or a router. Two are equal if they would answer alike."""

    digest: str  # of its files, and the name of their folder
    created: int = field(compare=False)
    bytes: int = field(compare=False)
    system_prompt: str | None = None
    max_concurrent_requests: int | None = None
    fingerprint: str | None = field(default=None, compare=False)  # a router's, when it was pushed
    labels: tuple[str, ...] = field(default=(), compare=False)  # a router's
    ignore_base_mismatch: bool = field(default=False, compare=False)  # an adapter's
    recorded_base: RecordedBase | None = field(default=None, compare=False)  # an adapter's, once saved
    kind: AdapterKind | None = field(default=None, compare=False)  # an adapter's


@dataclass
class History:
    """The pushed versions of one name, by number."""

    base: str | None  # an adapter's base model, or None for a router
    current: int | None  # None: the name is served only with a version
    versions: dict[int, Version] = field(default_factory=dict)
    previous: list[int] = field(default_factory=list)  # a rollback goes to the last of these


@dataclass(frozen=True)
class TeamKey:
    """An API key that an admin has created. Only its hash is kept."""

    name: str
    digest: str
    hint: str  # the key's last characters
    created: int
    models: tuple[str, ...] | None = None  # None: all
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    revoked: int | None = None  # when


@dataclass(frozen=True)
class Catalog:
    """A snapshot of everything that can change while the server runs. Each change gives a new `version`."""

    version: str = ""
    adapters: dict[str, AdapterEntry] = field(default_factory=dict)  # the current version of each
    aliases: dict[str, AliasWeights] = field(default_factory=dict)
    loads: dict[str, int] = field(default_factory=dict)  # how many times each model was told to reload
    unloaded: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()
    routing: dict[str, Routing] = field(default_factory=dict)  # overrides of the config's, by router
    histories: dict[str, History] = field(default_factory=dict)  # of the names that were pushed to
    adapter_versions: dict[str, AdapterEntry] = field(default_factory=dict)  # of those, by `name@number`
    keys: dict[str, TeamKey] = field(default_factory=dict)  # by digest
    power_percents: dict[str, int] = field(default_factory=dict)  # of every generator
    pauses: dict[str, PauseMode] = field(default_factory=dict)  # by generator
    cache_salts: dict[str, str] = field(default_factory=dict)  # by generator, since its prefix cache's reset
    config: Config | None = None  # the server's, with the live changes to its models
    specs: dict[str, ModelSpec] = field(default_factory=dict)  # of those models
    live_models: frozenset[str] = frozenset()  # the names whose model is not as the config file has it
    removed_models: dict[str, Body] = field(default_factory=dict)  # the file's models that are not served

    def adapter(self, target: str) -> AdapterEntry | None:
        """The adapter that a name stands for, with or without a version."""
        name = unversioned(target)
        if target == name or (target == f"{name}@{ORIGINAL}" and name not in self.histories):
            return self.adapters.get(name)
        return self.adapter_versions.get(target)

    def version_of(self, target: str) -> int | None:
        """The number of the version that a name stands for, or None if nothing was pushed to it."""
        if (history := self.histories.get(name := unversioned(target))) is None:
            return None
        return history.current if target == name else int(target.rpartition("@")[2])

    def base_of(self, name: str) -> str | None:
        """The base model of the adapter `name`, even if none of its versions is current."""
        known = self.adapters.get(name) or self.histories.get(name)
        return known.base if known else None

    def role(self, target: str) -> str | None:
        """The kind of model that a name stands for, as requests see it. None if there is no such name."""
        name = next(iter(self.aliases.get(target, [target])))
        spec = self.specs.get(adapter.base if (adapter := self.adapter(name)) else name)
        role = spec.config.role if spec else None
        if not adapter or role in (None, "generator"):
            return role
        return adapter.kind or ("classifier" if role == "router" else role)

    def mixes_spaces(self, weights: AliasWeights) -> bool:
        """Whether an alias with these targets would give vectors that cannot be compared with each other."""
        embedders = {name: weight for name, weight in weights.items() if self.role(name) == "embedder"}
        return bool(self.config and self.config.has_several_spaces(embedders))

    def preloaded(self, model: str) -> list[AdapterFiles]:
        """The adapters of a model that its `preload` names and whose files are complete."""
        preload = getattr(self.specs[model].config, "preload", False)
        own = {name: each.files for name, each in self.adapters.items() if each.base == model and each.files}
        return [own[name] for name in (own if preload is True else preload or ()) if name in own]

    def new_adapters(self, before: "Catalog") -> dict[str, AdapterEntry]:
        """The adapters in models' configs that an earlier catalog lacks, or has differently."""
        return {
            name: adapter
            for name, adapter in self.adapters.items()
            if adapter.origin == "config" and adapter != before.adapters.get(name)
        }
