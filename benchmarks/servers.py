"""Starting and stopping the servers under test, on loopback."""

import argparse
import copy
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from cluster.local import signal_all
from tests.load import RequestFailed, call
from tests.servers import ROUNDHOUSE, free_port, serve_file

CORES = psutil.cpu_count(logical=False) or 1
_settings: dict[str, Any] = {}  # from the command line, for each model that does not set them itself


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    start_seconds: float

    @property
    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Stop its processes meanwhile, because even an idle Ray takes some of the CPU."""
        processes = self.processes
        try:
            signal_all(processes, signal.SIGSTOP)
            yield
        finally:
            signal_all(processes, signal.SIGCONT)
            time.sleep(1 if len(processes) > 1 else 0)  # for Ray to catch up with its timers

    def memory_gb(self) -> float:
        """The proportional set size of all its processes."""
        return self.memory()["memory, GB"]

    def memory(self) -> dict[str, float]:
        """The proportional set size of all its processes, and of the largest, which runs the model."""
        sizes = []
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                sizes.append(process.memory_full_info().pss / 1e9)
        return {"memory, GB": sum(sizes), "largest process, GB": max(sizes)}


@contextmanager
def running(command: list[str], port: int, ready_route: str) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile() as log, tempfile.TemporaryDirectory() as data:
        began = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | {"ROUNDHOUSE_DATA": data}
        )
        try:
            while not _answers(f"http://127.0.0.1:{port}{ready_route}"):
                if process.poll() is not None or time.perf_counter() - began > 600:
                    raise RuntimeError(f"{command[0]} did not start:\n{Path(log.name).read_text()[-4000:]}")
                time.sleep(0.25)
            yield Server(
                f"http://127.0.0.1:{port}/v1", psutil.Process(process.pid), time.perf_counter() - began
            )
        finally:
            process.terminate()
            process.wait()


def _answers(url: str) -> bool:
    try:
        call("GET", url, timeout=5)
    except RequestFailed:
        return False
    return True


def parse_with_settings(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the command line. Its `--arithmetic` and `--speculation` apply to each later `roundhouse`."""
    parser.add_argument("--arithmetic", choices=["fast", "exact"], help="of every model")
    parser.add_argument(
        "--speculation", type=yaml.safe_load, metavar="YAML", help="of every generator, such as `off`"
    )
    arguments = parser.parse_args()
    for key in ("arithmetic", "speculation"):
        if (value := getattr(arguments, key)) is not None:
            _settings[key] = value
    return arguments


def generator(source: str, adapters: dict[str, Path] | None = None, **keys: Any) -> dict[str, Any]:
    folders = {name: str(folder) for name, folder in (adapters or {}).items()}
    return {"kind": "generator", "source": source, "adapters": folders, "preload": True} | keys


def application(models: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A Serve config with default deployments, in which no request is given up for waiting."""
    return serve_file({name: model | {"max_queue_wait_s": 0} for name, model in models.items()})


@contextmanager
def roundhouse(config: dict[str, Any]) -> Iterator[Server]:
    port, config = free_port(), copy.deepcopy(config)
    for model in config["applications"][0]["args"]["models"].values():
        for key, value in _settings.items():
            if key == "arithmetic" or model["kind"] == "generator":
                model.setdefault(key, value)
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(config | {"http_options": {"host": "127.0.0.1", "port": port}}, file)
        with running([*map(str, ROUNDHOUSE), file.name], port, "/ready") as server:
            yield server
