"""The operations of a decoder, in three backends: plain torch, Numba for CPUs and Triton for GPUs."""

from app.kernels.selection import kernels_for as kernels_for
