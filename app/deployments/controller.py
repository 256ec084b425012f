"""The two things that we need from Serve's controller and that Ray has no public call for."""

import math
from dataclasses import dataclass
from typing import Any

from ray.serve._private.client import ServeControllerClient
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema


@dataclass(frozen=True)
class Deployment:
    status: str
    message: str
    wanted_replicas: int
    replicas: dict[str, str]  # id → state
    max_ongoing: int
    max_queued: float
    may_sleep: bool

    @property
    def running(self) -> set[str]:
        return {replica for replica, state in self.replicas.items() if state == "RUNNING"}

    @property
    def failure(self) -> str | None:
        """Why Serve gave up, if it did. It also knows of replicas that died without a word."""
        if self.status != "DEPLOY_FAILED":
            return None
        return self.message.rpartition("app.errors.LoadError: ")[2].strip()


@dataclass(frozen=True)
class Application:
    status: str
    message: str
    deployments: dict[str, Deployment]


def deploy(config: ServeDeploySchema) -> None:
    """What `serve run` does with a file."""
    _client().deploy_apps(config)


def applications() -> dict[str, Application]:
    """From the data of Serve's REST API. `serve.status()` lacks the limits, and is too slow to poll."""
    return {
        name: Application(
            app["status"], app["message"], {key: _parse(value) for key, value in app["deployments"].items()}
        )
        for name, app in _client().get_serve_details()["applications"].items()
    }


def _parse(details: dict[str, Any]) -> Deployment:
    config = details["deployment_config"]
    return Deployment(
        status=details["status"],
        message=details["message"],
        wanted_replicas=details["target_num_replicas"],
        replicas={replica["replica_id"]: replica["state"] for replica in details["replicas"]},
        max_ongoing=config["max_ongoing_requests"],
        max_queued=math.inf if config["max_queued_requests"] == -1 else config["max_queued_requests"],
        may_sleep=(config.get("autoscaling_config") or {}).get("min_replicas") == 0,
    )


def _client() -> ServeControllerClient:
    client = _get_global_client()
    assert client is not None
    return client
