"""The kernels for NVIDIA GPUs."""

from app.kernels.cuda.backend import CudaKernels as CudaKernels
