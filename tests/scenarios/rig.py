"""The application that the scenarios run against, and the means to watch it and harm it."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from cluster.local import Cluster, local_cluster
from tests.load import Body, Client, completion
from tests.servers import MINILM, eventually, free_port, replicas_among, serve_file

Keys = dict[str, Any]
MODELS = ("chat", "a", "b")  # the base and its adapters
PATIENCE_S = 600  # for a replica to start on cores that are busy
# Serve would put these anywhere, and a stream ends with its ingress replica.
_ON_THE_HEAD = {"ray_actor_options": {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}}


def autoscaled(least: int, most: int, target: float = 2) -> Keys:
    """A deployment that follows its load within seconds, where Ray's defaults take minutes."""
    replicas = {"min_replicas": least, "max_replicas": most, "target_ongoing_requests": target}
    delays = {"upscale_delay_s": 2, "downscale_delay_s": 5, "metrics_interval_s": 1, "look_back_period_s": 3}
    return {"autoscaling_config": replicas | delays}


class Rig:
    """The generator `chat`, with the adapters `a` and `b`, and the embedder `embed`, which may sleep."""

    def __init__(self, cluster: Cluster, base: str, adapters: Sequence[str]) -> None:
        self.cluster = cluster
        common = {"threads": 1, "max_queue_wait_s": PATIENCE_S, "cold_start_timeout_s": PATIENCE_S}
        chat = {"kind": "generator", "source": base, "kv_cache_gb": 0.01, "preload": True}
        self.models: dict[str, Keys] = {
            "chat": chat | common | {"adapters": dict(zip(MODELS[1:], adapters, strict=False))},
            "embed": {"kind": "embedder", "source": MINILM} | common,
        }
        self._port = free_port()
        self.http = httpx.Client(
            base_url=f"http://127.0.0.1:{self._port}", timeout=PATIENCE_S, trust_env=False
        )

    def caller(self) -> Client:
        return Client(f"{self.http.base_url}/v1")

    def deploy(self, **deployments: Keys) -> None:
        """Unless `models` has changed, replicas are kept. Any model but `chat` sleeps by default.

        Every model is `autoscaled`, even to a fixed size: if one starts or ceases to be, Serve restarts all.
        """
        defaults = dict.fromkeys(self.models, autoscaled(0, 1)) | {"chat": autoscaled(1, 1)}
        entries = [{"name": name} | keys for name, keys in (defaults | deployments).items()]
        entries += [{"name": name} | _ON_THE_HEAD for name in ("ingress", "registry")]
        self.cluster.deploy(serve_file(self.models, entries) | {"http_options": {"port": self._port}})

    def serve(self, replicas: int, **keys: Any) -> None:
        """Have exactly so many replicas of `chat`."""
        self.deploy(chat=autoscaled(replicas, replicas) | keys)
        self.wait_for(replicas)

    def redeploy(self, **keys: Any) -> None:
        """Apply a change to `models`, which replaces every replica, and have one of `chat`."""
        old = [process for name in ("chat", "ingress", "registry") for process in self.replicas(name)]
        self.deploy(chat=autoscaled(1, 1) | keys)
        eventually(lambda: not any(process.is_running() for process in old), PATIENCE_S, pause=0.5)
        self.wait_for(1)

    def wait_for(self, replicas: int, model: str = "chat") -> None:
        """The status alone would count a replica whose death Serve has yet to notice."""

        def reached() -> bool:
            with suppress(httpx.HTTPError):  # the ingress may be starting too
                return len(self.replicas(model)) == replicas == self.status(model)["replicas"]
            return False

        eventually(reached, PATIENCE_S, pause=0.5)

    def status(self, model: str = "chat") -> Keys:
        status: Keys = self.http.get("/status").raise_for_status().json()["models"][model]
        return status

    def total(self, counter: str) -> float:
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        samples = [sample for family in families for sample in family.samples]
        return sum(sample.value for sample in samples if sample.name == f"roundhouse_{counter}_total")

    def replicas(self, model: str = "chat") -> list[psutil.Process]:
        return replicas_among(self.cluster.processes(), model)

    def node_of(self, process: psutil.Process) -> str:
        return next(node for node in self.cluster.nodes if process in self.cluster.processes_of(node))


@contextmanager
def start_rig(base: str, adapters: Sequence[str], workers: int) -> Iterator[Rig]:
    with local_cluster(workers) as cluster:
        rig = Rig(cluster, base, adapters)
        with rig.http:
            yield rig


def completions(tokens: int, seed: int = 0) -> Iterator[Body]:
    """Greedy streams for each model in turn, with prompts of 48 tokens that share no prefix."""
    draws = random.Random(seed)
    for model in itertools.cycle(MODELS):
        yield completion(draws.choices(range(100, 8000), k=48), tokens, model=model)


def first_to_work(processes: list[psutil.Process], cpu_s: float) -> psutil.Process:
    """Wait until one has computed for so long, which an idle replica takes a hundred times as long to do."""
    before = {process: process.cpu_times().user for process in processes}
    [worker, *_] = eventually(
        lambda: [process for process in processes if process.cpu_times().user - before[process] >= cpu_s],
        PATIENCE_S,
        pause=0.01,
    )
    return worker


async def watch(measure: Callable[[], Any], samples: list[tuple[float, Any]], period_s: float) -> None:
    """Add the time and a measurement to `samples`, until cancelled."""
    while True:
        samples.append((time.perf_counter(), await asyncio.to_thread(measure)))
        await asyncio.sleep(period_s)
