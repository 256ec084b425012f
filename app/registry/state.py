"""What the registry tells an ingress replica, and what an ingress replica can ask of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from app.config.spec import Body
from app.messages import AdapterState, ModelInfo
from app.metrics import MetricSamples
from app.registry.catalog import AdapterEntry, Catalog, PauseMode, Version
from app.registry.changes import Change, SetModel
from app.registry.storage import StorageClient

RequestCounts = dict[str, tuple[int, int]]  # one ingress replica's running and queued requests, by model
Spending = Mapping[tuple[str, str], int]  # what it has charged to rate limits, by a key's digest and the unit
Phase = Literal["loading", "ready", "sleeping", "failed", "unloading", "unloaded"]
UNAVAILABLE_PHASES = ("failed", "unloading", "unloaded")  # in these, no request waits for the model


@dataclass(frozen=True)
class ModelState:
    """The state of one model, as the registry last saw it."""

    phase: Phase
    replicas: int  # those that can answer
    max_ongoing: int  # per replica
    max_queued: float  # infinite where the queue has no limit
    info: ModelInfo | None = None
    load_seconds: float | None = None
    error: str | None = None
    stats: dict[str, int] = field(default_factory=dict)  # summed over the replicas
    adapters: dict[str, AdapterState] = field(default_factory=dict)  # by digest
    scales_to_zero: bool = False
    replica_ids: frozenset[str] = frozenset()  # of all that may have calls, also while they start or drain
    missing_layers: tuple[str, ...] = ()  # as far as a pipeline's replica has reported
    deployment: str | None = None  # the one that takes new requests, if any does
    deployments: frozenset[str] = frozenset()  # all that exist, with those that only finish their streams
    is_changing: bool = False  # another deployment is loading to take over
    pause: PauseMode | None = None  # an ingress replica adds this from its catalog


@dataclass(frozen=True)
class ModelPlan:
    """What a request to set a model would do."""

    change: SetModel
    action: Literal["added", "replaced", "updated", "unchanged"]  # an update needs no new deployment
    differences: dict[str, tuple[Any, Any]]
    new_adapters: dict[str, AdapterEntry]
    warnings: list[str]


@dataclass(frozen=True)
class IngressReport:
    """What an ingress replica tells the registry about itself in a poll."""

    version: str | None = None  # of its catalog
    counts: RequestCounts = field(default_factory=dict)
    spending: Spending = field(default_factory=dict)
    has_unsaved_records: bool = False
    deployments: frozenset[str] = frozenset()  # those that it sends requests to, or has streams on


@dataclass(frozen=True)
class RegistrySnapshot:
    """The registry's answer to a poll by an ingress replica."""

    states: dict[str, ModelState]
    catalog: Catalog | None = None  # None if it has not changed
    peers: dict[str, IngressReport] = field(default_factory=dict)  # the other ingress replicas
    draining: bool = False  # the server is about to stop
    has_batches: bool = False  # some batch has not ended
    unconfirmed_replicas: int = 0  # the other ingress replicas that may be serving from an older catalog
    not_lasting: str | None = None  # why changes would be lost, and so are refused


class RegistryClient(Protocol):
    """The gateway's calls to the registry. `refresh`, `look_up` and `change` also update its view."""

    @property
    def storage(self) -> StorageClient: ...

    async def refresh(self) -> None:
        """Fetch a new snapshot."""

    async def look_up(self, name: str) -> None:
        """Have the registry read the files of `name` again. This never raises."""

    async def inspect(self, adapter: AdapterEntry) -> AdapterEntry:
        """Check an adapter that is to be registered, and add its digest."""

    async def change(self, change: Change) -> None:
        """Save a change to the catalog. If it replaces a model, the new one is loaded first."""

    async def plan_model(self, name: str, body: Body, etag: str | None) -> ModelPlan:
        """Check a model's new config, and work out the change."""

    async def hold_version(self, upload: str, version: Version) -> str:
        """Keep the files that storage has unpacked from an upload, and return their folder."""

    async def release_version(self, digest: str) -> None:
        """End a push. The files that were held are deleted, unless the catalog has them now."""

    async def wake_batches(self) -> None:
        """Announce a new batch to the ingress replicas."""

    async def metrics(self) -> MetricSamples:
        """The metrics of all replicas, with this one's up to this moment."""
