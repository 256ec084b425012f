"""Makes a replica's process use what Ray gave it."""

import os
import socket
import sys

import psutil
import ray
from ray._private.utils import get_used_memory

from app.kernels.memory import device_memory_bytes, limit_gpu_memory


def claim_resources(threads: int | None) -> int:
    """Limit this process to its GPU share and set its number of threads, which is returned.

    Call this before importing torch.
    """
    context = ray.get_runtime_context()
    if not (gpus := context.get_accelerator_ids().get("GPU")):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if threads is None:
        # A `num_cpus` of 1 or less only affects scheduling, so that several models can share a laptop.
        reserved = context.get_assigned_resources().get("CPU", 0)
        threads = int(reserved) if reserved > 1 else _cores(context.get_node_id())
    for pool in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ[pool] = str(threads)
    # torch's idle threads should bridge the gap to its next operation, but then leave the cores to others.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    if gpus:
        limit_gpu_memory(gpu_share())
    return threads


def gpu_share() -> float:
    """Return the GPUs that Ray gave this process."""
    return float(ray.get_runtime_context().get_assigned_resources().get("GPU", 0))


def check_gpu() -> None:
    """Raise if the GPU has faulted. After an illegal memory access, every CUDA call of a process raises."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.current_stream().query()


def fits_twice() -> bool:
    """Return whether this node has the memory for another process like this one. Ray kills at 95%."""
    return bool(get_used_memory() + psutil.Process().memory_info().rss < 0.9 * device_memory_bytes("cpu"))


def node_suffix() -> str:
    """Name this node, for an error about files that other nodes may have. Empty if there is only one."""
    if len(ray.nodes()) == 1:
        return ""
    node = ray.get_runtime_context().get_node_id()
    return f" (on node {socket.gethostname()}, {ray.util.get_node_ip_address()}, id {node[:8]})"


def _cores(node_id: str) -> int:
    """The node's physical cores, as far as its container may use them."""
    [node] = [node for node in ray.nodes() if node["NodeID"] == node_id]
    allowed = max(1, int(node["Resources"].get("CPU", 1)))
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
