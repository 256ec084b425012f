"""The interface between the controller and Ray Serve."""

from dataclasses import dataclass
from typing import Any, Protocol

from app.config.spec import ModelSpec

VERSION_MARK = "~"  # no model's name has it


def model_of(deployment: str) -> str:
    """Return a deployment's model. `chat` is the config's deployment, and `chat~1a2b3c4d` a later one."""
    return deployment.partition(VERSION_MARK)[0]


@dataclass(frozen=True)
class DeploymentStatus:
    """What Serve knows of one deployment: its replicas and its limits."""

    status: str
    message: str
    target_replicas: int
    replicas: dict[str, str]  # id → state
    actor_names: dict[str, str]  # by replica id
    max_ongoing: int
    max_queued: float
    scales_to_zero: bool

    @property
    def running(self) -> set[str]:
        return {replica for replica, state in self.replicas.items() if state == "RUNNING"}

    @property
    def failure(self) -> str | None:
        """Why Serve gave up, if it did. This covers replicas that died without reporting."""
        if self.status != "DEPLOY_FAILED":
            return None
        return self.message.rpartition("app.errors.LoadError: ")[2].strip()


@dataclass(frozen=True)
class ApplicationStatus:
    """What Serve knows of one application."""

    status: str
    message: str
    deployments: dict[str, DeploymentStatus]
    deployed_at: float = 0  # when its config was last applied


@dataclass(frozen=True)
class Room:
    """How many replicas of a model's new version the cluster can place now."""

    beside: int  # while the old version runs
    fits_instead: bool  # whether one can be placed once the old version has stopped


class Cluster(Protocol):
    """The application's deployments. A change is ignored once Serve has begun to replace the application."""

    async def status(self) -> ApplicationStatus:
        """Return the status, without the registry and hung replicas. It is stale while the head is down."""

    def heard_from(self, replica: str) -> None:
        """Note that a replica is not hung."""

    async def configured_options(self) -> dict[str, dict[str, Any]] | None:
        """Return the config's `deployments` by name, or None if the application is being replaced."""

    def check_options(self, spec: ModelSpec) -> None:
        """Raise an InvalidRequest unless Ray accepts the spec's options."""

    async def prefetch(self, spec: ModelSpec) -> None:
        """Download a model's files, if it is certain which node will need them."""

    async def room_for(self, spec: ModelSpec, old: ModelSpec | None, old_replicas: int) -> Room:
        """Find room for a spec, or raise. A DependencyConflict means that other models have the room."""

    async def deploy(self, deployment: str, spec: ModelSpec, min_replicas: int = 0) -> None:
        """Add a deployment. If it exists, only its scaling is updated."""

    async def delete(self, deployment: str) -> None:
        """Remove a deployment. Its replicas finish their calls first."""
