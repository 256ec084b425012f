"""Hosts on a bridge that has no route out. Each has its own address, name, files and shared memory."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from cluster.local import signal_all

SUBNET = "10.77.0"
BRIDGE_ADDRESS = f"{SUBNET}.1"


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def run_isolated(command: list[str]) -> int:
    """Run a command in new namespaces, with no network. All that it starts ends with it."""
    namespaces = ["--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    return subprocess.run(["unshare", *namespaces, *command]).returncode


def add_bridge() -> None:
    run("ip link add bridge0 type bridge")
    run(f"ip address add {BRIDGE_ADDRESS}/24 dev bridge0")
    run("ip link set bridge0 up")
    run("ip link set lo up")


class Host:
    """One host. It sees its own copy of the folder `local` in that folder's place."""

    def __init__(self, name: str, number: int, local: Path) -> None:
        self.name, self.address = name, f"{SUBNET}.{number}"
        self.files = shutil.copytree(local, local.with_name(name), symlinks=True)
        self._holder = subprocess.Popen(["unshare", "--net", "--mount", "--uts", "sleep", "infinity"])
        while _network_of(self._holder.pid) == _network_of(os.getpid()):
            time.sleep(0.01)
        run(f"ip link add {name} type veth peer name eth0 netns {self._holder.pid}")
        run(f"ip link set {name} master bridge0 up")
        for command in (
            f"hostname {name}",
            f"mount --bind {self.files} {local}",
            "mount -t tmpfs tmpfs /dev/shm",
            f"ip address add {self.address}/24 dev eth0",
            "ip link set eth0 up",
            "ip link set lo up",
        ):
            self.run(*command.split())

    def run(self, *command: object, variables: dict[str, str] | None = None) -> None:
        enter = ["nsenter", f"--target={self._holder.pid}", "--net", "--mount", "--uts", f"--wd={Path.cwd()}"]
        with (log := self.files / "commands.log").open("a") as output:
            done = subprocess.run([*enter, *map(str, command)], env=variables, stdout=output, stderr=output)
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed on {self.name}:\n{log.read_text()[-3000:]}")

    def processes(self) -> list[psutil.Process]:
        own = _network_of(self._holder.pid)
        return [p for p in psutil.process_iter() if p.pid != self._holder.pid and _network_of(p.pid) == own]

    def cut_power(self) -> None:
        while processes := self.processes():
            signal_all(processes, signal.SIGSTOP)  # first, so that none can report the death of another
            signal_all(processes, signal.SIGKILL)
            time.sleep(0.05)

    def set_reachable(self, other: "Host", is_reachable: bool) -> None:
        """Drop the packets between two hosts silently, by means of wrong hardware addresses."""
        for here, there in ((self, other), (other, self)):
            neighbour = [there.address, "dev", "eth0"]
            if is_reachable:
                here.run("ip", "neighbour", "delete", *neighbour)
            else:
                here.run("ip", "neighbour", "replace", *neighbour, "lladdr", "02:00:00:00:00:00")


def _network_of(pid: int) -> Path | None:
    with suppress(OSError):  # it has ended
        return Path(f"/proc/{pid}/ns/net").readlink()
    return None
