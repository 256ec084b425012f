"""What the HTTP layer needs from the models behind it. The ingress implements this with Ray handles."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from app.messages import (
    AdapterState,
    Classification,
    ClassifyRequest,
    Delta,
    Embeddings,
    EmbedRequest,
    GenerateRequest,
    ModelInfo,
    Prompt,
    RerankRequest,
    Scores,
    Started,
    Target,
)
from app.metrics import Tallies
from app.registry.catalog import Adapter, Catalog, Change

OnStart = Callable[[], None]
Load = dict[str, tuple[int, int]]  # the running and the queued requests of one ingress replica, by model
Phase = Literal["loading", "ready", "sleeping", "failed", "unloading", "unloaded"]


@dataclass(frozen=True)
class ModelState:
    """One deployment, as the registry last saw it."""

    phase: Phase
    replicas: int  # those that can answer
    max_ongoing: int  # per replica
    max_queued: float  # infinite where the queue has no limit
    info: ModelInfo | None = None
    load_seconds: float | None = None
    error: str | None = None
    stats: dict[str, int] = field(default_factory=dict)  # summed over the replicas
    adapters: dict[str, AdapterState] = field(default_factory=dict)  # by digest
    may_sleep: bool = False
    missing_layers: tuple[str, ...] = ()  # as far as the replica of a split model has said


@dataclass(frozen=True)
class View:
    states: dict[str, ModelState]
    catalog: Catalog | None = None  # None: unchanged
    others: list[Load] = field(default_factory=list)  # of each other ingress replica
    draining: bool = False  # the server is about to stop


class Registrar(Protocol):
    """The registry. After `refresh`, `look_up` and `change`, the directory is up to date."""

    async def refresh(self) -> None: ...

    async def look_up(self, name: str) -> None:
        """Have it look at `name` afresh. This never fails."""

    async def inspect(self, adapter: Adapter) -> Adapter: ...

    async def change(self, change: Change) -> None: ...

    async def tallies(self) -> Tallies:
        """Of all replicas, with ours up to this moment."""


class Backend(Protocol):
    """One deployment. A call waits for a free replica, and stops its work if it is cancelled or closed.

    `on_start` is called when a replica takes the request. Failures are raised as RoundhouseError.
    """

    def reconnect(self) -> None:
        """Find the deployment by its name again."""

    def generate(self, request: GenerateRequest) -> AsyncGenerator[Started | Delta]: ...

    async def tokenize(self, target: Target, prompt: Prompt, on_start: OnStart) -> list[int]: ...

    async def detokenize(self, target: Target, tokens: list[int], on_start: OnStart) -> str: ...

    async def embed(self, request: EmbedRequest, on_start: OnStart) -> Embeddings: ...

    async def rerank(self, request: RerankRequest, on_start: OnStart) -> Scores: ...

    async def classify(self, request: ClassifyRequest, on_start: OnStart) -> Classification: ...
