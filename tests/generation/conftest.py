import pytest
import torch

from app.kernels.cpu import CpuKernels
from app.kernels.reference import ReferenceKernels


@pytest.fixture(params=["numba", "torch"])
def kernels(request):
    return CpuKernels(2) if request.param == "numba" else ReferenceKernels(torch.device("cpu"), torch.float32)
