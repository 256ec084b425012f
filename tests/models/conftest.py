import pytest
import torch

from app.kernels.cpu import CpuKernels
from app.kernels.reference import ReferenceKernels


@pytest.fixture(scope="session", autouse=True)
def one_torch_thread():
    """As beside the CPU kernels in a server: two pools of spinning threads would fight over the cores."""
    torch.set_num_threads(1)


@pytest.fixture(params=["numba", "torch"])
def kernels(request):
    return CpuKernels(2) if request.param == "numba" else ReferenceKernels(torch.device("cpu"), torch.float32)
