"""A Ray cluster of several nodes on this machine, serving a config file until it is interrupted.

It reads commands from its input: `add` starts a worker, `kill NAME` ends one without warning, and `deploy`
applies the file again.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from app.cli.environment import local_ray_environment

LOOPBACK = "127.0.0.1"
_HEAD = {"num_cpus": 0, "include_dashboard": False}


class ClusterError(Exception):
    """A node did not start, or a config was not accepted."""


class Cluster:
    """A head with no CPUs for models, and workers.

    Ray reads its settings once, when it is imported, so a process of its own drives the nodes.
    """

    def __init__(self, folder: Path, cpus: int) -> None:
        self.logs = folder / "ray/session_latest/logs"
        self.nodes: dict[str, list[psutil.Process]] = {}  # the roots of each one's tree of processes
        self._cpus = cpus
        self._names = (f"worker{number}" for number in itertools.count(1))
        self._pipe, theirs = multiprocessing.Pipe()
        self._driver = multiprocessing.get_context("spawn").Process(target=_drive, args=(folder, theirs))
        self._driver.start()
        theirs.close()

    def start_head(self) -> None:
        self._add("head", _HEAD)

    def add_worker(self) -> str:
        self._add(name := next(self._names), {"num_cpus": self._cpus})
        return name

    def deploy(self, document: dict[str, Any]) -> str:
        """Hand Serve the content of a config file. Gives the origin at which it will answer."""
        http = {"host": LOOPBACK, "port": 8000} | document.get("http_options", {})
        # A proxy on each node would need a port on each node.
        self._ask(_deploy, document | {"http_options": http, "proxy_location": "HeadOnly"})
        return f"http://{http['host']}:{http['port']}"

    def processes(self) -> list[psutil.Process]:
        return processes_in_session(self._driver.pid)

    def processes_of(self, node: str) -> list[psutil.Process]:
        return [each for root in self.nodes[node] for each in (root, *root.children(recursive=True))]

    def kill(self, node: str) -> None:
        _cut_power(self.processes_of(node))
        del self.nodes[node]

    def close(self) -> None:
        self._driver.kill()  # by itself, as it may not have started its session yet
        while processes := self.processes():
            _cut_power(processes)
        self._driver.join()

    def _add(self, name: str, options: dict[str, Any]) -> None:
        pids = self._ask(_add_node, options | {"node_name": name, "node_ip_address": LOOPBACK})
        self.nodes[name] = [psutil.Process(pid) for pid in pids]

    def _ask(self, order: Callable[[Any, dict[str, Any]], Any], argument: dict[str, Any]) -> Any:
        self._pipe.send((order, argument))
        if isinstance(outcome := self._pipe.recv(), ClusterError):
            raise outcome
        return outcome


@contextmanager
def local_cluster(workers: int = 2, cpus: int = 1) -> Iterator[Cluster]:
    """Start a cluster, and kill all its processes when the block ends."""
    # The path of a Unix socket, which Ray keeps here, must be short.
    with tempfile.TemporaryDirectory(prefix="rh", dir="/tmp") as folder:
        cluster = Cluster(Path(folder), cpus)
        try:
            cluster.start_head()
            for _ in range(workers):
                cluster.add_worker()
            yield cluster
        finally:
            cluster.close()


def processes_in_session(leader: int | None) -> list[psutil.Process]:
    """Return every process that the session's leader has started, including orphans."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def signal_all(processes: list[psutil.Process], signum: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # Ray's idle workers come and go
            process.send_signal(signum)


def _cut_power(processes: list[psutil.Process]) -> None:
    signal_all(processes, signal.SIGSTOP)  # first, so that no process can report the death of another
    signal_all(processes, signal.SIGKILL)


# In the driver


def _drive(folder: Path, pipe: Connection) -> None:
    """Run orders from `pipe` on Ray's `cluster_utils`, because `ray start` cannot join nodes on loopback."""
    os.setsid()
    os.environ["RAY_TMPDIR"] = tempfile.tempdir = str(folder)
    os.environ["ROUNDHOUSE_DATA"] = str(folder / "data")
    with local_ray_environment(), suppress(EOFError):
        from ray import cluster_utils

        from app.deployments.ray_patches import leave_out_unused_processes

        leave_out_unused_processes(needs_runtime_env=True)
        nodes = cluster_utils.Cluster()
        while True:
            order, argument = pipe.recv()
            try:
                pipe.send(order(nodes, argument))
            except Exception as error:
                pipe.send(ClusterError(f"{type(error).__name__}: {error}"))


def _add_node(nodes: Any, options: dict[str, Any]) -> list[int]:
    started = nodes.add_node(**options).all_processes
    return [info.process.pid for infos in started.values() for info in infos]


def _deploy(nodes: Any, document: dict[str, Any]) -> None:
    import ray
    from ray.serve.schema import ServeDeploySchema

    from app.cli import server

    if not ray.is_initialized():
        ray.init(address=nodes.address, log_to_driver=False, logging_level=logging.ERROR)
    server.deploy(ServeDeploySchema.model_validate(document))


# The command


def exit_on_signals() -> None:
    """Treat SIGTERM and SIGHUP like Ctrl-C. By default they would leave the nodes running."""
    for signum in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signum) != signal.SIG_IGN:  # as SIGHUP is under `nohup`
            signal.signal(signum, signal.default_int_handler)


def _obey(line: str, cluster: Cluster, config: Path) -> str:
    workers = [name for name in cluster.nodes if name != "head"]
    match line.split():
        case ["add"]:
            return f"{cluster.add_worker()} has joined."
        case ["kill", name] if name in workers:
            cluster.kill(name)
            return f"{name} is gone."
        case ["deploy"] if _is_valid(config):
            origin = cluster.deploy(_with_state_dirs(config))
            return f"Deployed. {origin}/ready answers 200 once the models have loaded."
    return f"Commands: add, deploy, kill {' | '.join(workers)}"


def _with_state_dirs(config: Path) -> dict[str, Any]:
    """Read a config, with the `state_dir` that `roundhouse serve` would use. All nodes share this disk."""
    from app.cli.config_file import read_config_file
    from app.cli.state_dirs import origin_of, settle_folders

    file, home = read_config_file(config), Path.home()
    settle_folders(file, origin_of(config, None, home), home)
    return file.serve.model_dump(mode="json", exclude_unset=True)


def _is_valid(config: Path) -> bool:
    return subprocess.run([Path(sys.executable).with_name("roundhouse"), "check", config]).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", type=Path, default="serve_config.yaml")
    parser.add_argument("--workers", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--cpus", type=int, default=1, help="that each worker offers; default: %(default)s")
    arguments = parser.parse_args()
    if not _is_valid(arguments.config):
        sys.exit(1)
    exit_on_signals()
    with suppress(KeyboardInterrupt), local_cluster(arguments.workers, arguments.cpus) as cluster:
        print(f"Started {', '.join(cluster.nodes)}. Logs: {cluster.logs}/serve", flush=True)
        for line in itertools.chain(["deploy"], sys.stdin):
            try:
                print(_obey(line, cluster, arguments.config), flush=True)
            except ClusterError as error:
                print(error, file=sys.stderr)
        signal.pause()  # in the background, there is no input


if __name__ == "__main__":
    main()
