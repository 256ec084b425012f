"""Changes the models of a three-host cluster under traffic, and then applies its config again."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from benchmarks.hosts.cluster import ADMIN_KEY, HostCluster, url_of
from benchmarks.hosts.network import Host
from tests.load import RequestFailed, call
from tests.scenarios.promises import Figures, judge
from tests.scenarios.rig import PATIENCE_S
from tests.servers import eventually

_CHAT = {"num_replicas": 2, "max_replicas_per_node": 1}
_BODY = {"prompt": "Hello", "max_tokens": 20, "temperature": 0, "ignore_eos": True}


def _fingerprint(host: Host, model: str) -> str | None:
    with suppress(RequestFailed):
        reply = call("POST", f"{url_of(host)}/v1/completions", json=_BODY | {"model": model})
        return reply.headers["X-Model-Fingerprint"]
    return None


def _put(cluster: HostCluster, name: str, body: dict[str, Any]) -> tuple[str | None, float]:
    """Return the model's new fingerprint, or None if the change failed, and the call's seconds."""
    began, fingerprint = time.perf_counter(), None
    with suppress(RequestFailed):
        url = f"{url_of(cluster.workers[0])}/v1/models/{name}"
        fingerprint = call("PUT", url, ADMIN_KEY, timeout=PATIENCE_S, json=body).json()["fingerprint"]
    return fingerprint, time.perf_counter() - began


@contextmanager
def _traffic(cluster: HostCluster) -> Iterator[list[str | None]]:
    """Yield the fingerprints of `chat`'s answers on both ingress replicas. None is a failed request."""
    done, answers = threading.Event(), list[str | None]()

    def send(host: Host) -> None:
        while not done.wait(0.2):
            answers.append(_fingerprint(host, "chat"))

    with ThreadPoolExecutor() as pool:
        pool.map(send, cluster.workers)
        try:
            yield answers
        finally:
            done.set()


def _serves(cluster: HostCluster, model: str, fingerprint: str | None) -> bool:
    return fingerprint is not None and all(
        _fingerprint(host, model) == fingerprint for host in cluster.workers
    )


def scenario(cluster: HostCluster) -> Figures:
    for host in cluster.hosts:
        cluster.start(host)
    cluster.deploy(_CHAT)
    cluster.wait_until_whole()
    config = call("GET", f"{url_of(cluster.workers[1])}/v1/config", ADMIN_KEY).json()
    chat, first = config["models"]["chat"]["config"], _fingerprint(cluster.workers[0], "chat")
    stages = [{"num_cpus": 0.1, "resources": {host.name: 1}} for host in cluster.workers]
    with _traffic(cluster) as answers:
        failed, _ = _put(cluster, "chat", chat | {"steering": {"x": f"{chat['source']}/none.gguf"}})
        second, replace_s = _put(cluster, "chat", chat | {"arithmetic": "exact"})
        is_replaced = _serves(cluster, "chat", second) and second != first
        cluster.wait_until_whole()
        split, add_s = _put(cluster, "split", chat | {"pipeline_stages": stages, "deployment": {}})
        is_added, replicas = _serves(cluster, "split", split), cluster.replicas("chat")
        cluster.deploy(_CHAT)  # Serve starts the config's own deployment again, and the registry removes it
        time.sleep(10)
        cluster.wait_until_whole()
        is_undisturbed = cluster.replicas("chat") == replicas
    call("DELETE", f"{url_of(cluster.workers[1])}/v1/models/split", ADMIN_KEY)

    cluster.deploy(_CHAT, max_request_mib=32)
    eventually(lambda: not any(each.is_running() for _, each in replicas), PATIENCE_S)
    cluster.wait_until_whole()
    has_lasted = _serves(cluster, "chat", second) and not cluster.replicas("split")
    cluster.deploy(_CHAT | {"max_ongoing_requests": 8}, max_request_mib=32)
    eventually(lambda: _serves(cluster, "chat", first), PATIENCE_S, pause=1)

    figures = {"seconds to replace two replicas": replace_s, "seconds to add a pipeline": add_s}
    promises = {
        "a bad change fails": failed is None,
        "both ingress replicas serve a change when it returns": is_replaced and is_added,
        "no request fails meanwhile": set(answers) == {first, second},
        "applying the same config restarts nothing": is_undisturbed,
        "changes outlast a redeploy": has_lasted,
    }
    return judge(figures | {"requests": len(answers), "failed": answers.count(None)}, promises)
