"""Pushes adapters to a cluster whose hosts share no disk, and checks that every host serves them."""

import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.hosts.cluster import ADMIN_KEY, HostCluster, url_of
from benchmarks.hosts.network import Host
from tests.load import call
from tests.scenarios.promises import Figures, judge
from tests.servers import BIN

_BODY = {"prompt": "Hello", "max_tokens": 200, "temperature": 0, "ignore_eos": True}
Answer = tuple[str, str]  # a fingerprint and a text


def _answers(cluster: HostCluster, model: str) -> set[Answer]:
    """Ask both ingress replicas so often at once that every replica of the model gets some requests."""

    def ask(host: Host) -> Answer:
        body = _BODY | {"model": model}
        reply = call("POST", f"{url_of(host)}/v1/completions", json=body)
        return reply.headers["X-Model-Fingerprint"], reply.json()["choices"][0]["text"]

    with ThreadPoolExecutor(16) as pool:
        return set(pool.map(ask, cluster.workers * 8))


def _command(cluster: HostCluster, *arguments: object) -> float:
    """Run `roundhouse` outside all hosts, and return its seconds."""
    began, variables = time.perf_counter(), {"ROUNDHOUSE_ADMIN_KEY": ADMIN_KEY}
    command = [BIN / "roundhouse", *map(str, arguments), "--url", url_of(cluster.workers[0])]
    subprocess.run(command, env=variables, check=True)
    return time.perf_counter() - began


def _reference(cluster: HostCluster, folder: Path) -> set[Answer]:
    """The answers of an adapter that every host reads from the shared folder."""
    cluster.load_adapter(cluster.workers[0], "reference", folder)
    return _answers(cluster, "reference")


def scenario(cluster: HostCluster) -> Figures:
    for host in cluster.hosts:
        cluster.start(host)
    # With few slots, an adapter's requests overflow from the replica that they prefer.
    chat = {"num_replicas": 2, "max_replicas_per_node": 1, "max_ongoing_requests": 2}
    cluster.deploy(chat, shares_state=False)
    cluster.wait_until_whole()
    seconds, answers = [], []
    for folder in cluster.adapters[:2]:
        copy = shutil.copytree(folder, cluster.shared / "pushed")
        seconds.append(_command(cluster, "adapter", "push", "sql", copy, "--base-model", "chat"))
        shutil.rmtree(copy)
        answers.append(_answers(cluster, "sql"))
    _command(cluster, "adapter", "rollback", "sql")
    rolled_back = _answers(cluster, "sql")
    _command(cluster, "adapter", "push", "staged", cluster.adapters[2], "--base-model", "split")
    staged = _answers(cluster, "staged")

    stored = [len(list(host.files.glob("state/versions/*"))) for host in cluster.workers]
    copied = [len(list(host.files.glob("cache/pushed/*"))) for host in cluster.workers]
    references = [_reference(cluster, folder) for folder in cluster.adapters]  # last, or they would be cached
    figures = {"seconds of the slower push": max(seconds), "versions on the registry's host": max(stored)}
    promises = {
        "only one host has the state": sorted(stored) == [0, 3],
        "the other has downloaded each version": sorted(copied) == [0, 3],
        "every replica answers as the original files do": answers == references[:2],
        "a rollback brings the first version back": rolled_back == answers[0] != answers[1],
        "pipeline stages answer as the original files do": staged == references[2],
    }
    return judge(figures | {"versions that the other host downloaded": max(copied)}, promises)
