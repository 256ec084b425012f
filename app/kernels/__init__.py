"""The operations of a decoder, in three backends: plain torch, Numba for CPUs and Triton for GPUs."""
