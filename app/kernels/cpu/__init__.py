"""The CPU kernels, which Numba compiles for the machine that they run on."""

from app.kernels.cpu.backend import CpuKernels as CpuKernels
