"""The calls to Serve that Ray has no public API for."""

import math
from dataclasses import dataclass
from typing import Any

import ray
from ray.serve._private.client import ServeControllerClient
from ray.serve._private.constants import SERVE_NAMESPACE
from ray.serve.config import HTTPOptions
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema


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


def deploy(config: ServeDeploySchema) -> None:
    """Deploy a config, as `serve run` does with a file."""
    _client().deploy_apps(config)


def applications() -> dict[str, ApplicationStatus]:
    """The status of each application. `serve.status()` lacks the limits, and is too slow to poll."""
    return {
        name: ApplicationStatus(
            app["status"], app["message"], {key: _parse(value) for key, value in app["deployments"].items()}
        )
        for name, app in _client().get_serve_details()["applications"].items()
    }


def deployment_overrides(args: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the `deployments` of the config with these `args`, by name. A builder is not given them."""
    client = _get_global_client(raise_if_no_controller_running=False) if ray.is_initialized() else None
    for app in client.get_serve_details()["applications"].values() if client else ():
        if (config := app.get("deployed_app_config")) and config.get("args") == args:
            return {deployment["name"]: deployment for deployment in config.get("deployments", ())}
    return {}


def http_options() -> HTTPOptions:
    """Return the cluster's HTTP settings. The first call asks the controller, and so can block."""
    options: HTTPOptions = _client().http_config
    return options


def replica_actor(name: str) -> Any:
    """Return the handle of a replica's actor. This asks the head node, and so can block."""
    return ray.get_actor(name, SERVE_NAMESPACE)


def _parse(details: dict[str, Any]) -> DeploymentStatus:
    config = details["deployment_config"]
    return DeploymentStatus(
        status=details["status"],
        message=details["message"],
        target_replicas=details["target_num_replicas"],
        replicas={replica["replica_id"]: replica["state"] for replica in details["replicas"]},
        actor_names={replica["replica_id"]: replica["actor_name"] for replica in details["replicas"]},
        max_ongoing=config["max_ongoing_requests"],
        max_queued=math.inf if config["max_queued_requests"] == -1 else config["max_queued_requests"],
        scales_to_zero=(config.get("autoscaling_config") or {}).get("min_replicas") == 0,
    )


def _client() -> ServeControllerClient:
    client = _get_global_client()
    assert client is not None
    return client
