"""Makes a local Ray start just the processes that the server uses. `ray.init` has no settings for that."""

import signal
from typing import Any, NamedTuple

import ray
from ray._private import ray_constants, services
from ray._private.node import Node

_raylet: Any = ray._raylet  # its stubs lack these names

# The raylet insists on a child process for each agent. This one ends with the raylet, which holds its input.
_IDLE_COMMAND = ["sh", "-c", "read line", "ray-agent"]
_PORT_NOT_IN_USE = -1
_DASHBOARD_AGENT_PORTS = (
    _raylet.METRICS_AGENT_PORT_NAME,
    _raylet.METRICS_EXPORT_PORT_NAME,
    _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
)
_MAX_EARLY_WORKERS = 8


class RayNeeds(NamedTuple):
    """What a config needs of Ray."""

    workers: int
    runtime_env: bool


def start_only(needs: RayNeeds) -> None:
    """Patch Ray to leave out its autoscaler, dashboard, log forwarder and agents, which take 70 MB each."""
    for method in ("start_monitor", "start_api_server", "start_log_monitor"):
        setattr(Node, method, lambda *args, **options: None)
    agents: dict[str, tuple[str, ...]] = {ray_constants.PROCESS_TYPE_DASHBOARD_AGENT: _DASHBOARD_AGENT_PORTS}
    if not needs.runtime_env:
        agents[ray_constants.PROCESS_TYPE_RUNTIME_ENV_AGENT] = (_raylet.RUNTIME_ENV_AGENT_PORT_NAME,)
    _leave_out_agents(agents)
    _start_workers_early(min(needs.workers, _MAX_EARLY_WORKERS))
    _block_stop_signals()


def _leave_out_agents(ports_by_agent: dict[str, tuple[str, ...]]) -> None:
    python_command, start_raylet = (
        services._build_python_executable_command_memory_profileable,
        Node.start_raylet,
    )

    def command(process: str, *args: Any, **options: Any) -> list[str]:
        return _IDLE_COMMAND if process in ports_by_agent else python_command(process, *args, **options)

    def start_without_agents(node: Node, *args: Any, **options: Any) -> None:
        for ports in ports_by_agent.values():
            for port in ports:  # the raylet waits for the agent to write these
                _raylet.persist_port(node.get_session_dir_path(), node.node_id, port, _PORT_NOT_IN_USE)
        start_raylet(node, *args, **options)

    vars(services).update(_build_python_executable_command_memory_profileable=command)
    setattr(Node, "start_raylet", start_without_agents)  # noqa: B010


def _block_stop_signals() -> None:
    """Have Ray's processes inherit a mask that blocks SIGTERM and SIGHUP, as Ray does with SIGINT.

    systemd and a closing terminal signal every process at once. Ray must live until open requests finish.
    Ray can then no longer ask its processes to end, so `local_ray` kills them.
    """
    start_process = services.start_ray_process

    def start(*args: Any, **options: Any) -> Any:
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP})
        try:
            return start_process(*args, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)

    vars(services).update(start_ray_process=start)
    setattr(Node, "kill_all_processes", lambda *args, **options: None)  # noqa: B010


def _start_workers_early(count: int) -> None:
    """Have the raylet start the replicas' processes at once, so that they import while Serve starts."""
    start_process = services.start_ray_process

    def start(command: list[str], process: str, *args: Any, **options: Any) -> Any:
        if process == ray_constants.PROCESS_TYPE_RAYLET:
            command = [
                *command,
                f"--num_prestart_python_workers={count}",
                f"--maximum_startup_concurrency={count}",
            ]
        return start_process(command, process, *args, **options)

    vars(services).update(start_ray_process=start)
