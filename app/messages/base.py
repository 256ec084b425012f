"""What every request has: the model and the weights that it expects."""

from dataclasses import dataclass, field
from typing import ClassVar, Generic, Literal, TypeVar

from app.errors import ModelIdentityMismatch

Result = TypeVar("Result")


@dataclass(frozen=True)
class BaseIdentity:
    """Which model a generator serves, whatever its file format and settings."""

    source: str
    revision: str | None = None
    samples: tuple[tuple[str, str], ...] = ()  # the first values of a few tensors, as float32 in base64


@dataclass(frozen=True)
class AdapterFiles:
    """Where an adapter's files are. Each request carries this, so replicas keep no list of adapters."""

    base: str  # the name of the model that it adapts
    source: str
    revision: str | None
    digest: str  # of the content that the request expects
    is_pushed: bool = False  # if so, a node that cannot see `source` downloads it from the registry
    ignore_base_mismatch: bool = False  # whether its config may name another base model
    recorded_base: BaseIdentity | None = None  # what the generator served when the adapter was added to it


@dataclass(frozen=True)
class AdapterState:
    """Whether a replica has an adapter in memory."""

    phase: Literal["unloaded", "loading", "loaded", "failed"]
    note: str | None = None  # a warning, or why it failed


@dataclass(frozen=True)
class Target:
    """The model and the weights that a request expects. The replica that does the work checks both."""

    model: str
    fingerprint: str | None = None
    adapter: AdapterFiles | None = None
    request_id: str = field(default="", compare=False, repr=False)  # for the replica's log
    alias: str | None = field(default=None, compare=False, repr=False)  # the alias that chose this model
    steering: str | None = field(default=None, compare=False, repr=False)  # what a resumed stream began with
    deployment: str | None = field(default=None, compare=False, repr=False)  # where a resumed stream began

    def check_name(self, owner: str) -> None:
        """Raise unless `owner` is the model that serves this target."""
        if (self.adapter.base if self.adapter else self.model) != owner:
            raise ModelIdentityMismatch(f"This replica serves '{owner}', not '{self.model}'.")

    def check(self, loaded: str) -> None:
        """Raise if the target expects other weights than the `loaded` fingerprint."""
        if self.fingerprint not in (None, loaded):
            raise ModelIdentityMismatch(
                f"Model '{self.model}' has loaded the weights {loaded}, not the requested {self.fingerprint}."
            )

    def check_steering(self, steering: str) -> None:
        """Raise if the target is that of a resumed stream, which began with other directions than these."""
        if self.steering not in (None, steering):
            raise ModelIdentityMismatch(
                f"Model '{self.model}' would steer with '{steering}', not the earlier '{self.steering}'."
            )


@dataclass(frozen=True)
class ModelInfo:
    """The properties of a loaded model, as its replica reports them."""

    fingerprint: str
    device: str
    dtype: str
    runtime: str
    max_length: int
    dim: int | None = None
    pooling: str | None = None  # of an embedder
    tool_format: str | None = None  # of a generator
    steering: dict[str, str] | None = None  # of a generator: the hash of each direction, by name
    takes_images: bool | None = None  # of a generator
    labels: tuple[str, ...] = ()
    uses_history: bool = False  # this and the next two fields are for routers
    features: int = 0
    min_confidence: float | None = None  # as calibrated in training
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class UnaryRequest(Generic[Result]):
    """A request that has a single result, where a generation has a stream."""

    kind: ClassVar[str]  # the kind of model that can answer it
    other_kinds: ClassVar[tuple[str, ...]] = ()  # that can too
    target: Target


@dataclass(frozen=True)
class Accepted:
    """The first item of every call to a replica."""

    replica: str  # its id
    deployment: str | None = None
