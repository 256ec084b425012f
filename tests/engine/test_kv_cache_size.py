from types import SimpleNamespace

import pytest
import torch

from app.config import GeneratorConfig
from app.engine.kv_cache.sizing import kv_cache_gb
from app.errors import LoadError
from app.kernels import memory
from app.kernels.memory import available_gpu_bytes, device_memory_bytes, limit_gpu_memory

GB = 2**30


def size(available_bytes, memory_gb=16, context_gb=1, state_bytes=0, **settings):
    spec = SimpleNamespace(
        available_bytes=available_bytes, memory_bytes=memory_gb * GB, state_bytes=state_bytes
    )
    return kv_cache_gb(GeneratorConfig(source="base", **settings), spec, int(context_gb * GB))


@pytest.mark.parametrize(
    ("memory_gb", "context_gb", "expected"),
    [(16, 0.01, 1), (16, 0.3, 1.2), (16, 1.5, 2), (16, 3, 3.03), (16, 20, 4), (4, 0.01, 0.5), (512, 16, 64)],
)
def test_shared_memory_holds_some_contexts_within_a_modest_share(memory_gb, context_gb, expected):
    assert size(None, memory_gb, context_gb) == pytest.approx(expected)
    assert size(None, memory_gb, context_gb, kv_cache_gb=7) == 7


def test_a_hybrid_has_room_for_a_context_beside_its_states():
    assert size(None, context_gb=1.5, state_bytes=2**20) > 3


def test_a_containers_limit_counts_as_its_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CONTAINER_LIMITS", [limit := tmp_path / "memory.max"])
    limit.write_text("max\n")
    assert device_memory_bytes("cpu") > GB
    limit.write_text(f"{GB}\n")
    assert device_memory_bytes("cpu") == GB


class FakeGPU:
    """What one process sees of a GPU of 80 GB."""

    fraction, held, others = 1.0, 0, 0

    def __init__(self, monkeypatch):
        for name, function in {
            "is_available": lambda: True,
            "mem_get_info": lambda: (80 * GB - self.held - self.others, 80 * GB),
            "memory_reserved": lambda: self.held,
            "get_per_process_memory_fraction": lambda: self.fraction,
            "set_per_process_memory_fraction": lambda fraction: setattr(self, "fraction", fraction),
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)


def test_the_kv_cache_takes_what_is_left_of_the_replicas_share(monkeypatch):
    gpu = FakeGPU(monkeypatch)
    gpu.held = 15 * GB
    assert available_gpu_bytes() is None  # a user's own program was given no share
    assert device_memory_bytes("cuda") == 65 * GB

    limit_gpu_memory(0.75)
    assert available_gpu_bytes() == pytest.approx((60 - 0.75 - 15) * GB)
    assert size(available_gpu_bytes()) == pytest.approx(0.9 * 44.25 - 2)
    assert size(available_gpu_bytes(), kv_cache_gb=8) == 8

    gpu.others = 55 * GB  # a program that Ray does not know of
    assert available_gpu_bytes() == 10 * GB


@pytest.mark.parametrize("settings", [{}, {"kv_cache_gb": 0.5}])
def test_a_share_that_is_too_small_names_the_remedy(settings):
    with pytest.raises(LoadError, match=r"leave 2\.2 GB.*raise `num_gpus`"):
        size(int(2.2 * GB), **settings)
