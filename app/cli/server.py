"""Runs a config on a local Ray: checks its address, deploys it, shows progress, and drains it on exit."""

import asyncio
import errno
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ray import serve
from ray.serve.schema import HTTPOptionsSchema, ServeDeploySchema

from app.cli.config_file import ConfigFile
from app.cli.environment import direct_ingress_variables
from app.cli.local_ray import LocalRay, local_ray
from app.cli.resources import deployment_requirements
from app.config import INGRESS, REGISTRY
from app.controller.cluster import ApplicationStatus, model_of
from app.controller.controller import REPORT_PERIOD_S, ControllerClient
from app.deployments import serve_api
from app.deployments.ray_patches import RayNeeds
from app.deployments.registry_client import RegistryConnection
from app.errors import ConfigError, LoadError, ModelUnavailable
from app.registry.database import Database
from app.registry.keys import check_exposure, environment_keys
from app.registry.saved_state import SavedState
from app.sources.folders import cache_warning

_POLL_S = 0.25
_OTHER_PORT = "choose another with --port or `http_options.port`"
_OTHER_GRPC_PORT = "choose another with --grpc-port or `args.grpc_port`"


def run_server(file: ConfigFile) -> None:
    """Start Ray, deploy the config, and serve until a signal arrives."""
    if _has_one_ingress_replica(file):  # a proxy would cost as much as it does, and have nothing to balance
        os.environ.update(direct_ingress_variables(file.serve.http_options.port))
    started_at = time.monotonic()
    with local_ray(_ray_needs(file)) as ray:
        print(f"Ray has started. Logs: {ray.log_dir}/serve", flush=True)
        deploy(file.serve)
        printed: set[str] = set()
        while ray.should_run():
            applications = serve_api.applications()
            for line in _progress(file, applications):
                if line not in printed:
                    printed.add(line)
                    print(f"[{time.monotonic() - started_at:3.0f} s] {line}", flush=True)
            if all(map(_has_started, applications.values())):
                asyncio.run(_serve_until_stopped(file, ray))
                return
            time.sleep(_POLL_S)


async def _serve_until_stopped(file: ConfigFile, ray: LocalRay) -> None:
    """Print the URLs, wait for a signal, and then let the open requests finish."""
    # Use each handle early: its first call blocks until Ray answers, which it may no longer do when we stop.
    registries = [
        RegistryConnection(serve.get_deployment_handle(REGISTRY, app)).controller for app in file.models
    ]
    warnings = [warning for registry in registries for warning in await registry.warnings()]
    for warning in filter(None, [*warnings, cache_warning()]):
        print(f"Warning: {warning}", flush=True)
    await asyncio.sleep(REPORT_PERIOD_S)  # until the ingress has heard that the models are ready
    _print_urls(file)
    while ray.should_run():
        await asyncio.sleep(_POLL_S)
    print("Finishing open requests. Signal again to stop at once.", flush=True)
    draining = asyncio.create_task(_drain(registries))
    while not (draining.done() or ray.num_signals > 1 or ray.dead_processes):
        await asyncio.wait([draining], timeout=_POLL_S)


async def _drain(registries: list[ControllerClient]) -> None:
    """Stop admitting requests, and wait until the open ones have finished."""
    with suppress(ModelUnavailable, TimeoutError):  # without the registry, open requests cannot be counted
        while True:
            async with asyncio.timeout(10):
                if not any([await registry.drain() for registry in registries]):
                    return
            await asyncio.sleep(_POLL_S)


def _ray_needs(file: ConfigFile) -> RayNeeds:
    # Serve has a controller. Each application has a task that builds it, an ingress and a registry.
    workers = 1 + sum(3 + len(config.models) for config in file.models.values())
    return RayNeeds(workers, runtime_env="runtime_env" in file.serve.model_dump_json(exclude_unset=True))


def _has_one_ingress_replica(file: ConfigFile) -> bool:
    """Whether the file has one application, whose ingress is fixed at one replica."""
    first, *others = file.serve.applications
    ingress = [
        deployment.model_dump(exclude_unset=True)
        for deployment in first.deployments
        if deployment.name == INGRESS
    ]
    scales = any(
        options.get("num_replicas", 1) != 1 or options.get("autoscaling_config") for options in ingress
    )
    return not others and not scales


def _print_urls(file: ConfigFile) -> None:
    for app, config in file.applications:
        if config.grpc_port:
            print(f"gRPC is at {_local_address(file.serve.http_options.host, config.grpc_port)}", flush=True)
        if app.route_prefix:
            url = server_url(file.serve.http_options) + app.route_prefix.rstrip("/")
            models, state = ", ".join(config.owners), config.state_dir
            print(f"Ready at {url}/v1 with {models}. Console: {url}/ (state in {state})", flush=True)


def deploy(config: ServeDeploySchema) -> None:
    """Start Serve on the connected Ray and submit the config, without waiting for the models to load."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(
        proxy_location=config.proxy_location,
        http_options=config.http_options.model_dump(),
        grpc_options=config.grpc_options.model_dump(),
        tracing_config=config.tracing_config,
        controller_options=config.controller_options,
    )
    serve_api.deploy(config)


def _has_started(app: ApplicationStatus) -> bool:
    """Return whether every deployment is up, but for live changes that have failed."""
    others = [each.status for each in app.deployments.values() if not each.failure]
    return app.status == "RUNNING" or (len(others) < len(app.deployments) and set(others) == {"HEALTHY"})


def _progress(file: ConfigFile, applications: dict[str, ApplicationStatus]) -> Iterator[str]:
    """Yield a progress line for each model, or raise a LoadError if one of the config's has failed.

    A live change that fails does not stop the server, as only a running server can undo it.
    """
    for app_name, app in applications.items():
        models = file.models[app_name].models if app_name in file.models else {}
        for name, deployment in app.deployments.items():
            model = model_of(name)
            is_live = model != name
            if deployment.failure and not is_live:
                raise LoadError(f"'{model}' failed to load: {deployment.failure}")
            if deployment.failure:
                yield f"{model} failed to load: {deployment.failure} Replace or remove it."
            elif "to be scheduled" in deployment.message:  # Serve's warning names the missing resources
                yield deployment.message
            elif (is_live or model in models) and deployment.status == "HEALTHY":
                yield f"{model} is {'ready' if deployment.running else 'asleep until it is asked for'}"
            elif is_live:
                yield f"{model} is loading, as it was last set on the running server"
            elif model in models:
                yield f"{model} is loading {models[model].source}"
        if app.status == "DEPLOY_FAILED" and not any(each.failure for each in app.deployments.values()):
            raise LoadError(f"'{app_name}' failed to deploy: {app.message}")


def server_url(http: HTTPOptionsSchema) -> str:
    """Return a URL that reaches the server from this machine."""
    return f"{'https' if http.ssl_certfile else 'http'}://{_local_address(http.host, http.port)}"


def _local_address(host: str, port: int) -> str:
    return _host_and_port({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def check_keys(file: ConfigFile) -> None:
    """Raise if an application would be open to the network. Its ingress would refuse too, but later."""
    for app, config in file.applications:
        assert config.state_dir
        variables = os.environ | deployment_requirements(app, config)[INGRESS].runtime_env["env_vars"]
        with (database := Database(Path(config.state_dir))).read() as connection:
            keys = [*environment_keys(variables), SavedState.read(database, connection).keys]
        check_exposure(config, file.serve.http_options.host, has_key=any(keys))


def check_addresses(file: ConfigFile) -> None:
    """Raise a ConfigError if we cannot listen on HTTP's port and gRPC's. Ray would retry forever."""
    http = file.serve.http_options
    check_address(http)
    for port in filter(None, (config.grpc_port for config in file.models.values())):
        if port == http.port:
            raise ConfigError(f"HTTP has port {port}, so for gRPC {_OTHER_GRPC_PORT}.")
        check_address(http.model_copy(update={"port": port}), _OTHER_GRPC_PORT)


def check_address(http: HTTPOptionsSchema, remedy: str = _OTHER_PORT) -> None:
    """Raise a ConfigError if we cannot listen on the address. Ray would find out later, and retry forever."""
    family = socket.AF_INET6 if ":" in http.host else socket.AF_INET
    try:
        socket.create_server((http.host, http.port), family=family).close()
    except (OSError, OverflowError, TypeError) as error:
        address = _host_and_port(http.host, http.port)
        raise ConfigError(f"Cannot listen on {address}: {_listen_failure(error, remedy)}.") from None


def _listen_failure(error: Exception, remedy: str) -> str:
    """Explain why the address cannot be used, and what to do about it."""
    match error:
        case OSError(errno=errno.EADDRINUSE):
            return f"the port is in use. Stop the program that has it, or {remedy}"
        case PermissionError():
            return f"you may not use that port. Ports below 1024 need root, so {remedy}"
        case OverflowError():
            return f"ports end at 65535, so {remedy}"
    return "that is no address of this machine. Give --host or `http_options.host` 127.0.0.1 or 0.0.0.0"


def _host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
