"""Every patch of Ray. Each is needed for safety, or gains 15% or more in throughput, latency or memory.

Ray has no setting for any of them. tests/test_ray_patches.py fails when Ray's code changes under one.
"""

import asyncio
import ipaddress
import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray._common.tls_utils import add_port_to_grpc_server
from ray._private import ray_constants, services
from ray._private.node import Node
from ray.exceptions import RayError
from ray.serve._private import replica
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.serve._private.http_util import start_asgi_http_server
from ray.serve._private.metrics_utils import QUEUED_REQUESTS_KEY
from ray.serve.handle import DeploymentHandle
from uvicorn.config import HTTP_PROTOCOLS
from uvicorn.importer import import_from_string

logger = logging.getLogger("ray.serve")
_raylet: Any = ray._raylet  # its stubs lack these names
_HTTP_PROTOCOL = "app.deployments.http_server:LimitedHttpProtocol"  # by name, as importing it loads FastAPI
_PROXY_POLL_S = 5
_MAX_EARLY_WORKERS = 8
_tasks: set[asyncio.Task[None]] = set()  # asyncio itself keeps no strong reference to a task


def _replace(owner: object, name: str, replacement: object) -> None:
    getattr(owner, name)  # fail if Ray has renamed it
    setattr(owner, name, replacement)


def _do_nothing(*args: object, **options: object) -> None:
    pass


# In the replicas, however Ray was started. Call the first two before Serve opens any port.


def confine_to_loopback() -> None:
    """Safety: on a loopback node, keep this replica's internal port on loopback too.

    Serve would open it on every interface.
    """
    node = ray.util.get_node_ip_address()
    if ipaddress.ip_address(node).is_loopback:
        _replace(
            replica, "add_port_to_grpc_server", lambda server, _: add_port_to_grpc_server(server, f"{node}:0")
        )


def limit_http_servers() -> None:
    """Safety: put `LimitedHttpProtocol` into this ingress replica's HTTP server, and into Serve's proxies.

    Otherwise a client without a key could fill their memory with one endless header.
    """
    HTTP_PROTOCOLS["auto"] = _HTTP_PROTOCOL
    _tasks.add(asyncio.create_task(_limit_new_proxies()))
    if os.environ.get("RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH") == f"{__name__}.run_without_proxy":
        # Bind as the proxy does. Otherwise a dead replica's connections would block the port for a minute.
        _replace(
            replica,
            "start_asgi_http_server",
            lambda *args, **options: start_asgi_http_server(*args, **options | {"enable_so_reuseport": True}),
        )


async def _limit_new_proxies() -> None:
    """Keep looking for proxies, because Serve replaces dead ones and starts one on each new node."""
    controller = await asyncio.to_thread(ray.get_actor, SERVE_CONTROLLER_NAME, SERVE_NAMESPACE)
    known: set[Any] = set()
    while True:
        with suppress(RayError):  # the controller is restarting
            proxies = set((await controller.get_proxies.remote()).values())
            for proxy in proxies - known:
                try:
                    await proxy.__ray_call__.remote(_limit_proxy)
                    await controller.__ray_call__.remote(_stop_proxies_last)
                except RayError as error:
                    logger.warning("A proxy of Serve has no limits on headers, and will not drain: %s", error)
            known = proxies
        await asyncio.sleep(_PROXY_POLL_S)


def _limit_proxy(proxy: Any) -> None:
    """Runs in a proxy's actor, and affects the connections that it accepts from then on."""

    def set_protocol(started: asyncio.Task[Any]) -> None:
        _, server = started.result()
        server.config.http = server.config.http_protocol_class = protocol

    if hasattr(proxy, "_start_http_server_task"):  # the actor that manages HAProxy has no HTTP server
        protocol = import_from_string(_HTTP_PROTOCOL)
        proxy._start_http_server_task.add_done_callback(set_protocol)


def _stop_proxies_last(controller: Any) -> None:
    """Safety: when Serve shuts down, keep its proxies until the replicas have finished their requests.

    Serve would kill the proxies first, and so cut off every open request.
    """
    proxies, deployments = controller.proxy_state_manager, controller.deployment_state_manager

    def shutdown() -> None:
        if deployments.is_ready_for_shutdown():
            type(proxies).shutdown(proxies)

    _replace(proxies, "shutdown", shutdown)


def report_demand(handle: DeploymentHandle[Any], demand: Callable[[], int]) -> None:
    """Throughput: make the samples that a handle sends to the autoscaler add up to `demand()`.

    Serve counts only the handle's calls. That leaves out the requests that have no slot yet, and counts an
    encoder's batch as one, so a busy model would keep one replica. A policy of our own would not help,
    because a user's `autoscaling_config` replaces it. Any thread may call `demand`.
    """
    router: Any = handle._init_router()
    metrics = router._asyncio_router._metrics_manager
    store = metrics.metrics_store
    add_sample = store.add_metrics_point

    def add_with_demand(sample: dict[Any, float], timestamp: float) -> None:
        if QUEUED_REQUESTS_KEY in sample:
            queued = demand() - sum(metrics.num_requests_sent_to_replicas.values())
            sample = {QUEUED_REQUESTS_KEY: max(queued, sample[QUEUED_REQUESTS_KEY])}
        add_sample(sample, timestamp)

    _replace(store, "add_metrics_point", add_with_demand)


# In Serve's controller, if `roundhouse serve` has one ingress replica.


def run_without_proxy() -> None:
    """Latency: let the ingress replica have the HTTP port, with no proxy in front.

    An embedding of one short text takes 12 ms instead of 21 ms.
    """
    from ray.serve._private.deployment_state import DeploymentStateManager
    from ray.serve._private.proxy_state import ProxyStateManager

    # In direct ingress mode the controller starts a proxy, whatever `proxy_location` says.
    _replace(ProxyStateManager, "_get_target_nodes", lambda self, proxy_nodes: [])
    # The controller frees ports only when this version changes. It does not change when a replica dies while
    # starting, so that replica would keep the only port for ever.
    _replace(DeploymentStateManager, "get_ingress_membership_version", lambda self: time.monotonic_ns())


# In `roundhouse serve`, before it starts Ray.


class RayNeeds(NamedTuple):
    """How many worker processes a config needs of Ray, and whether it has a `runtime_env`."""

    workers: int
    runtime_env: bool


def patch_local_ray(needs: RayNeeds) -> None:
    leave_out_unused_processes(needs.runtime_env)
    _start_workers_early(min(needs.workers, _MAX_EARLY_WORKERS))
    _block_stop_signals()


def leave_out_unused_processes(needs_runtime_env: bool) -> None:
    """Memory: do not start Ray's autoscaler, dashboard, log forwarder and agents.

    This saves 280 MB, which is 27% of a server with one embedder.
    """
    for method in ("start_monitor", "start_api_server", "start_log_monitor"):
        _replace(Node, method, _do_nothing)
    ports_by_agent = {
        ray_constants.PROCESS_TYPE_DASHBOARD_AGENT: [
            _raylet.METRICS_AGENT_PORT_NAME,
            _raylet.METRICS_EXPORT_PORT_NAME,
            _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
        ]
    }
    if not needs_runtime_env:
        ports_by_agent[ray_constants.PROCESS_TYPE_RUNTIME_ENV_AGENT] = [_raylet.RUNTIME_ENV_AGENT_PORT_NAME]
    python_command = services._build_python_executable_command_memory_profileable
    start_raylet = Node.start_raylet

    def command(process: str, *args: Any, **options: Any) -> Any:
        if process in ports_by_agent:  # the raylet needs a child for it. This one waits for the raylet to end
            return ["sh", "-c", "read line", "ray-agent"]
        return python_command(process, *args, **options)

    def start_without_agents(node: Node, *args: Any, **options: Any) -> None:
        for ports in ports_by_agent.values():
            for port in ports:  # the raylet waits for the agent to write these
                _raylet.persist_port(node.get_session_dir_path(), node.node_id, port, -1)
        start_raylet(node, *args, **options)

    _replace(services, "_build_python_executable_command_memory_profileable", command)
    _replace(Node, "start_raylet", start_without_agents)


def _start_workers_early(count: int) -> None:
    """Latency: start a process for each replica at once, so that they import while Serve starts.

    Three embedders are ready in 16 s instead of 19 s. Ray's own choice is a process of 90 MB for each core.
    """
    start_process = services.start_ray_process
    flags = [f"--num_prestart_python_workers={count}", f"--maximum_startup_concurrency={count}"]

    def start(command: list[str], process: str, *args: Any, **options: Any) -> Any:
        is_raylet = process == ray_constants.PROCESS_TYPE_RAYLET
        return start_process(command + flags if is_raylet else command, process, *args, **options)

    _replace(services, "start_ray_process", start)


def _block_stop_signals() -> None:
    """Safety: start Ray's processes with SIGTERM and SIGHUP blocked, as Ray does with SIGINT.

    systemd and a closing terminal signal every process at once, which would cut off open requests.
    Ray can then no longer ask its processes to end, so `local_ray` kills them.
    """
    start_process = services.start_ray_process

    def start(*args: Any, **options: Any) -> Any:
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP})
        try:
            return start_process(*args, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)

    _replace(services, "start_ray_process", start)
    _replace(Node, "kill_all_processes", _do_nothing)
