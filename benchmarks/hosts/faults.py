"""The faults. Each returns when it is over. The cluster may still be repairing itself after a short one."""

import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

from benchmarks.hosts.cluster import PATIENCE_S, HostCluster
from benchmarks.hosts.network import Host
from cluster.local import signal_all
from tests.servers import eventually, title

_BRIEF_S = 1.5  # too short for a health check to fail
_PARTITION_S = 25  # long enough for Serve to replace the replicas behind it


class Faults:
    """Does harm to a cluster, and notes when a worker's ingress replica did not live through it."""

    def __init__(self, cluster: HostCluster, seed: int) -> None:
        self.ingress_outages: list[tuple[Host, float, float]] = []
        self._cluster, self._random = cluster, random.Random(seed)

    def schedule(self, count: int) -> list[Callable[[], None]]:
        """Return the faults in a random order. The long ones are rare, but each comes at least once."""
        long = [self.hang_replica, self.partition, self.lose_node, self.lose_head]
        short = [self.kill_replica, self.pause_replica, self.partition_briefly] * 2
        short += [self.kill_registry, self.pause_registry, self.kill_ingress, self.kill_controller]
        faults = long * max(1, count // 64)
        faults += [short[index % len(short)] for index in range(count - len(faults))]
        return self._random.sample(faults, len(faults))

    def kill_replica(self) -> None:
        self._cluster.wait_until_whole()
        signal_all([self._pick("chat")[1]], signal.SIGKILL)

    def pause_replica(self) -> None:
        self._pause(self._pick("chat")[1])

    def kill_registry(self) -> None:
        signal_all([self._pick("registry")[1]], signal.SIGKILL)

    def pause_registry(self) -> None:
        self._pause(self._pick("registry")[1])

    def kill_controller(self) -> None:
        def controllers() -> list[psutil.Process]:
            return [each for each in self._cluster.head.processes() if "ServeController" in title(each)]

        signal_all(eventually(controllers, PATIENCE_S), signal.SIGKILL)

    def kill_ingress(self) -> None:
        host, process = self._pick("ingress")
        with self._ingress_outage(host):
            signal_all([process], signal.SIGKILL)
            time.sleep(0.2)

    def partition_briefly(self) -> None:
        self._cut_off(self._random.choice(self._cluster.workers), _BRIEF_S)

    def hang_replica(self) -> None:
        self._cluster.wait_until_whole()
        _, process = self._pick("chat")
        process.suspend()
        eventually(lambda: not title(process), PATIENCE_S)
        self._cluster.wait_until_whole()

    def partition(self) -> None:
        self._cluster.wait_until_whole()
        host, _ = self._pick("chat")
        with self._ingress_outage(host):  # Serve gives it up, and it is killed once it can be reached
            self._cut_off(host, _PARTITION_S)
            time.sleep(5)
            self._wait_and_revive(host)

    def lose_node(self) -> None:
        self._cluster.wait_until_whole()
        host, _ = self._pick("chat")
        with self._ingress_outage(host):
            host.cut_power()
            self._wait_and_revive(host)

    def lose_head(self) -> None:
        self._cluster.wait_until_whole()
        self._cluster.head.cut_power()
        time.sleep(10)
        self._cluster.start(self._cluster.head)
        eventually(
            lambda: any("ServeController" in title(each) for each in self._cluster.head.processes()),
            PATIENCE_S,
        )
        self._cluster.wait_until_whole()

    def _wait_and_revive(self, host: Host) -> None:
        """Wait for the cluster to be whole. Start Ray on the host if it has died, as Kubernetes would."""

        def is_whole() -> bool:
            if not any("raylet/raylet" in title(each) for each in host.processes()):
                host.cut_power()
                self._cluster.start(host)
            return self._cluster.is_whole()

        eventually(is_whole, PATIENCE_S, pause=0.5)

    def _pick(self, deployment: str) -> tuple[Host, psutil.Process]:
        return self._random.choice(eventually(lambda: self._cluster.replicas(deployment), PATIENCE_S))

    def _pause(self, process: psutil.Process) -> None:
        signal_all([process], signal.SIGSTOP)
        time.sleep(_BRIEF_S)
        signal_all([process], signal.SIGCONT)

    def _cut_off(self, host: Host, seconds: float) -> None:
        """Cut a worker off from the other hosts. Clients and the shared folder can still reach it."""
        for is_reachable in (False, True):
            for other in self._cluster.hosts:
                if other is not host:
                    host.set_reachable(other, is_reachable)
            time.sleep(0 if is_reachable else seconds)

    @contextmanager
    def _ingress_outage(self, host: Host) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.ingress_outages.append((host, began, time.perf_counter()))
