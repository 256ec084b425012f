"""Runs a config on a local Ray: deploys it, shows its progress, and drains it at the end."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ServeDeploySchema

from app.cli.address import origin
from app.cli.config_file import ConfigFile
from app.cli.environment import ingress_on_port
from app.cli.local_ray import LocalRay, local_ray
from app.config import INGRESS, REGISTRY
from app.deployments import controller
from app.deployments.registry import REPORT_PERIOD_S
from app.errors import LoadError

_POLL_S = 0.5


def run_server(file: ConfigFile) -> None:
    config = _without_proxy(file.serve) if _has_one_ingress_replica(file) else file.serve
    began = time.monotonic()
    with local_ray() as ray:
        print(f"Ray has started. Logs: {ray.logs}/serve", flush=True)
        deploy(config)
        told: set[str] = set()
        while ray.is_wanted():
            applications = controller.applications()
            for line in _progress(file, applications):
                if line not in told:
                    told.add(line)
                    print(f"[{time.monotonic() - began:3.0f} s] {line}", flush=True)
            if all(app.status == "RUNNING" for app in applications.values()):
                asyncio.run(_serve_until_stopped(file, ray))
                return
            time.sleep(_POLL_S)


async def _serve_until_stopped(file: ConfigFile, ray: LocalRay) -> None:
    # A handle's first use blocks until Ray answers, and a signal to the whole process group ends Ray too.
    registries = [serve.get_deployment_handle(REGISTRY, app) for app in file.models]
    for registry in registries:
        await registry.tallies.remote({})
    await asyncio.sleep(REPORT_PERIOD_S)  # until the ingress has heard that the models are ready
    _print_urls(file)
    while ray.is_wanted():
        await asyncio.sleep(_POLL_S)
    print("Finishing open requests. Signal again to stop at once.", flush=True)
    draining = asyncio.create_task(_drain(registries))
    while not (draining.done() or ray.signals > 1 or ray.dead):
        await asyncio.wait([draining], timeout=_POLL_S)


async def _drain(registries: list[DeploymentHandle[Any]]) -> None:
    with suppress(RayError, TimeoutError):  # with no registry, nobody can say what is open
        while True:
            async with asyncio.timeout(10):
                if not sum([await registry.drain.remote() for registry in registries]):
                    return
            await asyncio.sleep(_POLL_S)


def _has_one_ingress_replica(file: ConfigFile) -> bool:
    first, *others = file.serve.applications
    ingress = [
        deployment.model_dump(exclude_unset=True)
        for deployment in first.deployments
        if deployment.name == INGRESS
    ]
    scales = any(keys.get("num_replicas", 1) != 1 or keys.get("autoscaling_config") for keys in ingress)
    return not others and not scales


def _without_proxy(config: ServeDeploySchema) -> ServeDeploySchema:
    """Serve's proxy costs as much CPU as the ingress, and has no replicas to choose between.

    It cannot be turned off, so it moves to a port that nobody uses.
    """
    os.environ.update(ingress_on_port(config.http_options.port))
    with socket.create_server(("127.0.0.1", 0)) as spare:
        aside = config.http_options.model_copy(update={"port": spare.getsockname()[1]})
    return config.model_copy(update={"http_options": aside})


def _print_urls(file: ConfigFile) -> None:
    for app, config in file.ours:
        if app.route_prefix:
            url = origin(file.serve.http_options) + app.route_prefix.rstrip("/")
            print(f"Ready at {url}/v1 with {', '.join(config.owners)}. Console: {url}/", flush=True)


def deploy(config: ServeDeploySchema) -> None:
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(
        proxy_location=config.proxy_location,
        http_options=config.http_options.model_dump(),
        grpc_options=config.grpc_options.model_dump(),
        tracing_config=config.tracing_config,
        controller_options=config.controller_options,
    )
    controller.deploy(config)


def _progress(file: ConfigFile, applications: dict[str, controller.ApplicationStatus]) -> Iterator[str]:
    """A line on each model. Raises the cause if anything has failed."""
    for name, app in applications.items():
        models = file.models[name].models if name in file.models else {}
        for model, deployment in app.deployments.items():
            if deployment.failure:
                raise LoadError(f"'{model}' failed to load: {deployment.failure}")
            if "to be scheduled" in deployment.message:  # Serve's warning names the missing resources
                yield deployment.message
            elif model in models and deployment.status == "HEALTHY":
                yield f"{model} is {'ready' if deployment.running else 'asleep until it is asked for'}"
            elif model in models:
                yield f"{model} is loading {models[model].source}"
        if app.status == "DEPLOY_FAILED":
            raise LoadError(f"'{name}' failed to deploy: {app.message}")
