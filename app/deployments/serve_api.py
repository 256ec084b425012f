"""The calls to Serve that Ray has no public API for."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve
from ray._private.state import available_resources_per_node
from ray.serve._private.application_state import override_deployment_info
from ray.serve._private.build_app import build_app
from ray.serve._private.client import ServeControllerClient
from ray.serve._private.constants import SERVE_NAMESPACE
from ray.serve._private.deploy_utils import deploy_args_to_deployment_info, get_deploy_args
from ray.serve._private.logging_utils import get_serve_logs_dir
from ray.serve.config import HTTPOptions
from ray.serve.context import _get_global_client
from ray.serve.schema import DeploymentSchema, ServeApplicationSchema, ServeDeploySchema

from app.config import REGISTRY
from app.config.spec import SCALING_KEYS
from app.controller.cluster import VERSION_MARK, ApplicationStatus, DeploymentStatus
from app.messages import Result


@dataclass(frozen=True)
class RunningApplication:
    """Adds and removes the deployments of an application, and leaves its other deployments running.

    Serve can only replace all of an application, and cannot stop a deployment that a config lists. So this
    edits the application's target state inside Serve's controller, which then does the rest as usual.
    """

    name: str
    code_version: str | None  # of the registry. Once Serve has another, all calls do nothing

    def configured_options(self) -> dict[str, dict[str, Any]] | None:
        """Return the entries of the config's `deployments`, by name."""

        def read(target: Any) -> list[dict[str, Any]]:
            entries = target.config.deployments if target.config else []
            return [entry.model_dump(mode="json", exclude_unset=True) for entry in entries]

        entries = self._in_controller(read)
        return None if entries is None else _by_name(entries)

    def put(self, application: serve.Application, options: dict[str, Any]) -> None:
        """Add a deployment with `options` as its entry in `deployments`, or else update its scaling."""
        runtime_env = ray.get_runtime_context().runtime_env
        [bound] = build_app(application, name=self.name, default_runtime_env=runtime_env).deployments
        app, name, scaling_keys, is_ours = self.name, bound.name, SCALING_KEYS, VERSION_MARK in bound.name
        args = get_deploy_args(
            name, bound._replica_config, deployment_config=bound._deployment_config, version=self.code_version
        )

        def put(target: Any) -> None:
            config = target.config or ServeApplicationSchema(import_path="none:none")
            config = config.model_copy(update={"deployments": [DeploymentSchema(name=name, **options)]})
            info = deploy_args_to_deployment_info(**args, app_name=app)
            info = override_deployment_info({name: info}, config)[name]
            if present := target.deployment_infos.get(name):
                scaling = {key: getattr(info.deployment_config, key) for key in scaling_keys}
                info = present.update(deployment_config=present.deployment_config.model_copy(update=scaling))
            target.deployment_infos[name] = info
            if target.build and is_ours:  # so that it lasts when the same config is applied again
                target.build.deployment_infos[name] = info

        self._in_controller(put)

    def delete(self, name: str) -> None:
        is_ours = VERSION_MARK in name

        def delete(target: Any) -> None:
            target.deployment_infos.pop(name, None)
            if target.build and is_ours:
                target.build.deployment_infos.pop(name, None)

        self._in_controller(delete)

    def _in_controller(self, work: Callable[[Any], Result]) -> Result | None:
        """Run `work` on the target state. It must refer to nothing of ours, which Serve may not import."""
        app, code_version, registry = self.name, self.code_version, REGISTRY

        def run(controller: Any) -> Any:
            manager = controller.application_state_manager
            target = manager._application_states[app]._target_state
            own = (target.deployment_infos or {}).get(registry)
            if target.deleting or own is None or own.version != code_version:
                return None
            result = work(target)
            manager.save_checkpoint()
            return result

        result: Result | None = ray.get(_client()._controller.__ray_call__.remote(run))
        return result


def deploy(config: ServeDeploySchema) -> None:
    """Deploy a config, as `serve run` does with a file."""
    _client().deploy_apps(config)


def applications() -> dict[str, ApplicationStatus]:
    """The status of each application. `serve.status()` lacks the limits, and is too slow to poll."""
    return {
        name: ApplicationStatus(
            app["status"],
            app["message"],
            {key: _parse(value) for key, value in app["deployments"].items()},
            app["last_deployed_time_s"],
        )
        for name, app in _client().get_serve_details()["applications"].items()
    }


def deployment_overrides(args: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the `deployments` of the config with these `args`, by name. A builder is not given them."""
    client = _get_global_client(raise_if_no_controller_running=False) if ray.is_initialized() else None
    for app in client.get_serve_details()["applications"].values() if client else ():
        if (config := app.get("deployed_app_config")) and config.get("args") == args:
            return _by_name(config.get("deployments", ()))
    return {}


def free_resources() -> dict[str, dict[str, float]]:
    """Return the resources that are not reserved, by node."""
    free: dict[str, dict[str, float]] = available_resources_per_node()
    return free


def http_options() -> HTTPOptions:
    """Return the cluster's HTTP settings. The first call asks the controller, and so can block."""
    options: HTTPOptions = _client().http_config
    return options


def replica_actor(name: str) -> Any:
    """Return the handle of a replica's actor. This asks the head node, and so can block."""
    return ray.get_actor(name, SERVE_NAMESPACE)


def logs_folder() -> str:
    """Return the folder of Serve's logs on this node."""
    return str(get_serve_logs_dir())


def sockets_folder() -> str:
    """Return the folder of this node's Unix sockets. Ray has checked that a name of 12 bytes fits there."""
    node: Any = ray._private.worker.global_worker.node
    return str(node.get_sockets_dir_path())


def _by_name(entries: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {entry["name"]: {key: entry[key] for key in entry if key != "name"} for entry in entries}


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
