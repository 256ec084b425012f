import pytest
import torch

from app.config import GeneratorConfig
from app.engine.loading import kv_cache_gb
from app.errors import LoadError
from app.memory import available_gpu_bytes, limit_gpu_memory

GB = 2**30


def config(**settings):
    return GeneratorConfig(source="base", **settings)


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
    assert kv_cache_gb(config(), available_gpu_bytes()) == 1  # a user's own program was given no share

    limit_gpu_memory(0.75)
    assert available_gpu_bytes() == pytest.approx((60 - 0.75 - 15) * GB)
    assert kv_cache_gb(config(), available_gpu_bytes()) == pytest.approx(0.9 * 44.25 - 2)
    assert kv_cache_gb(config(kv_cache_gb=8), available_gpu_bytes()) == 8

    gpu.others = 55 * GB  # a program that Ray does not know of
    assert available_gpu_bytes() == 10 * GB


@pytest.mark.parametrize("settings", [{}, {"kv_cache_gb": 0.5}])
def test_a_share_that_is_too_small_names_the_remedy(settings):
    with pytest.raises(LoadError, match=r"leave 2\.2 GB.*raise `num_gpus`"):
        kv_cache_gb(config(**settings), int(2.2 * GB))
