"""Runs a config on a Ray of its own, from the first process to the last."""

import asyncio
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.schema import ServeDeploySchema

from app.cli.address import origin
from app.cli.config_file import ConfigFile
from app.cli.environment import ingress_on_port
from app.config import INGRESS, REGISTRY
from app.deployments import controller
from app.deployments.registry import REPORT_PERIOD_S
from app.errors import LoadError

_POLL_S = 0.5


def run_server(file: ConfigFile) -> None:
    config = _without_proxy(file.serve) if _has_one_ingress_replica(file) else file.serve
    began = time.monotonic()
    with _local_ray() as stop:
        deploy(config)
        told: set[str] = set()
        while not stop.wait(_POLL_S):
            applications = controller.applications()
            for line in _progress(file, applications):
                if line not in told:
                    told.add(line)
                    print(f"[{time.monotonic() - began:3.0f} s] {line}", flush=True)
            if all(app.status == "RUNNING" for app in applications.values()):
                time.sleep(REPORT_PERIOD_S)  # until the ingress has heard it too
                _print_urls(file)
                stop.wait()
                stop.clear()
                asyncio.run(_drain(file, hurry=stop))
                return


async def _drain(file: ConfigFile, hurry: threading.Event) -> None:
    """Let open requests finish, unless a second signal comes."""
    registries = [serve.get_deployment_handle(REGISTRY, app) for app in file.models]
    print("Finishing open requests. Signal again to stop at once.", flush=True)
    with suppress(RayError, TimeoutError):  # a signal to the whole process group has ended Ray already
        while not hurry.is_set():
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


@contextmanager
def _local_ray() -> Iterator[threading.Event]:
    """Gives an event that SIGINT and SIGTERM set. Whatever ends the block, no process of Ray outlives it."""
    stop = threading.Event()
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        context: Any = ray.init(
            address="local", include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR
        )
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # Ray has just set its own
            signal.signal(signum, lambda *_: stop.set())
        print(f"Ray has started. Logs: {context.address_info['session_dir']}/logs/serve", flush=True)
        yield stop
    finally:
        processes = psutil.Process().children(recursive=True)
        ray.shutdown()
        for process in processes:  # a worker that is busy loading would not notice for a while
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=5)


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


def _progress(file: ConfigFile, applications: dict[str, controller.Application]) -> Iterator[str]:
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
