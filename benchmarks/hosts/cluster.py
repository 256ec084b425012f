"""A head and two workers, with Ray's GCS kept in Redis. They share only `state_dir` and the adapters."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from app.cli.environment import direct_ingress_variables, private_home
from app.sources import cache_folder
from benchmarks.hosts.network import BRIDGE_ADDRESS, Host
from tests.load import RequestFailed, call
from tests.servers import BIN, eventually, replicas_among, serve_file, shipped

PORT, ADMIN_KEY = 8000, "admin"
PATIENCE_S = 300
_DEPLOY = """import json, sys, ray
from ray.serve.schema import ServeDeploySchema
from app.cli.server import deploy
ray.init(address=sys.argv[1])
deploy(ServeDeploySchema.model_validate(json.loads(sys.argv[2])))"""


def _kubernetes_variables() -> dict[str, str]:
    """Ray's settings in the Kubernetes file, without HAProxy: a client must know which ingress it has."""
    head = shipped("cluster/rayservice.yaml")["spec"]["rayClusterConfig"]["headGroupSpec"]
    entries = head["template"]["spec"]["containers"][0]["env"]
    return {
        e["name"]: e["value"] for e in entries if e["name"].startswith("RAY_") and "PROXY" not in e["name"]
    }


def write_files(folder: Path) -> None:
    """Write what each host has a copy of, and what they share. This needs the model hub."""
    from tests.checkpoints import save_adapter, save_decoder

    base = save_decoder(folder / "local/base", "qwen2", max_position_embeddings=32768)
    for seed in (1, 2, 3):
        save_adapter(folder / f"shared/adapters/v{seed}", base, seed=seed)
    shutil.copytree(cache_folder("kernels"), folder / "local/cache/kernels")  # as an image would have them


class HostCluster:
    """Serves a random Qwen2 as `chat`. Each worker has an ingress replica, and room for two of `chat`."""

    def __init__(self, folder: Path) -> None:
        local, self.shared = folder / "local", folder / "shared"
        self._base, self.adapters = local / "base", sorted((self.shared / "adapters").iterdir())
        (local / "home").mkdir()
        password = secrets.token_hex()
        self._variables = {
            **os.environ,
            **private_home(local / "home"),
            **_kubernetes_variables(),
            **direct_ingress_variables(PORT),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_TMPDIR": str(local),
            "RAY_worker_niceness": "0",
            "ROUNDHOUSE_CACHE": str(local / "cache"),
            "ROUNDHOUSE_ADMIN_KEY": ADMIN_KEY,
        }
        self._redis = {
            "RAY_REDIS_ADDRESS": f"{BRIDGE_ADDRESS}:6379",
            "RAY_external_storage_namespace": "hosts",
        }
        self._password = password
        server = shutil.which("valkey-server") or "redis-server"
        options = ["--bind", BRIDGE_ADDRESS, "--requirepass", password, "--save", ""]
        subprocess.Popen([server, *options], stdout=subprocess.DEVNULL, cwd=folder)
        names = ("head", "worker1", "worker2")
        self.hosts = [Host(name, 10 + index, local) for index, name in enumerate(names)]
        self.head, *self.workers = self.hosts

    def start(self, host: Host) -> None:
        (host.files / "ray/ray_current_cluster").unlink(missing_ok=True)  # a new pod would not have it
        common = [f"--node-ip-address={host.address}", "--object-store-memory=100000000"]
        variables = self._variables
        if host is self.head:
            options = ["--head", "--num-cpus=0", "--include-dashboard=false", "--no-monitor"]
            options += [f"--redis-password={self._password}"]
            variables = variables | self._redis
        else:
            options = [f"--address={self.head.address}:6379", "--num-cpus=2", "--labels=pool=cpu"]
            options += [f"--resources={json.dumps({host.name: 1})}"]
        host.run(BIN / "ray", "start", *common, *options, variables=variables)

    def deploy(self, chat: dict[str, Any], shares_state: bool = True, **args: Any) -> None:
        """Deploy `chat`. If `state_dir` is not shared, there is also `split`, with a stage on each worker."""
        model = {"kind": "generator", "source": str(self._base), "threads": 1, "kv_cache_gb": 0.01}
        model |= {"adapter_roots": [str(self.shared / "adapters")], "max_queue_wait_s": 120}
        on_workers = {"ray_actor_options": {"num_cpus": 0, "label_selector": {"pool": "cpu"}}}
        deployments = [
            {"name": "chat", "ray_actor_options": {"num_cpus": 1}} | chat,
            {"name": "ingress", "num_replicas": 2, "max_replicas_per_node": 1} | on_workers,
            {"name": "registry"} | on_workers,
        ]
        stages = [{"num_cpus": 0.1, "resources": {host.name: 1}} for host in self.workers]
        models = {"chat": model} | ({} if shares_state else {"split": model | {"pipeline_stages": stages}})
        state_dir = (self.shared if shares_state else self._base.parent) / "state"
        document = serve_file(models, deployments, state_dir=str(state_dir), allow_anonymous=True, **args)
        document |= {"http_options": {"host": "0.0.0.0", "port": PORT}}
        arguments = f"{self.head.address}:6379", json.dumps(document)
        self.head.run(sys.executable, "-c", _DEPLOY, *arguments, variables=self._variables)

    def replicas(self, deployment: str) -> list[tuple[Host, psutil.Process]]:
        """Return the replicas that have finished starting."""
        return [(host, each) for host, each in self._processes(deployment) if _has_started(each)]

    def count_unstarted(self) -> int:
        """Count the replicas that have not started. Ray can lose one that starts as the head dies."""
        return sum(not _has_started(each) for _, each in self._processes(""))

    def _processes(self, deployment: str) -> list[tuple[Host, psutil.Process]]:
        return [
            (host, each) for host in self.workers for each in replicas_among(host.processes(), deployment)
        ]

    def load_adapter(self, host: Host, name: str, folder: Path | str) -> str:
        """Add or replace an adapter of `chat` through a worker's ingress, and return its fingerprint."""
        body = {"lora_name": name, "lora_path": str(folder), "base_model": "chat", "load_inplace": True}
        reply = call("POST", f"{url_of(host)}/v1/load_lora_adapter", ADMIN_KEY, timeout=60, json=body)
        return str(reply.json()["fingerprint"])

    def get(self, host: Host, route: str) -> Any:
        """Return the JSON from a worker's ingress, or None if it does not answer."""
        with suppress(RequestFailed):
            return call("GET", f"{url_of(host)}{route}", timeout=2).json()
        return None

    def is_whole(self, replicas: int = 2) -> bool:
        """Whether every replica has started, and each ingress sees the other one and all replicas."""
        if [len(self.replicas(name)) for name in ("chat", "ingress", "registry")] != [replicas, 2, 1]:
            return False
        seen = [self.get(host, "/status") for host in self.workers]
        return all(
            s and (s["ingress_replicas"], s["models"]["chat"]["replicas"]) == (2, replicas) for s in seen
        )

    def wait_until_whole(self, replicas: int = 2) -> None:
        eventually(lambda: self.is_whole(replicas), PATIENCE_S, pause=0.5)


def _has_started(replica: psutil.Process) -> bool:
    """Read Serve's log through the process's descriptor, because its path is in another mount namespace."""
    for descriptor in Path(f"/proc/{replica.pid}/fd").glob("*"):
        with suppress(OSError):  # it has been closed
            if descriptor.readlink().match("serve/replica_*.log"):
                with descriptor.open("rb") as log:
                    return any(b"Finished initializing replica" in line for line in log)
    return False


def url_of(host: Host) -> str:
    return f"http://{host.address}:{PORT}"
