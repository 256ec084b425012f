"""An encoder's share of the machine."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch
from threadpoolctl import threadpool_limits


def limit_threads(threads: int) -> None:
    """Hold this process to its budget. Libraries otherwise size their pools by the whole machine."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(threads)
    threadpool_limits(1, user_api="blas")  # NumPy's matrices here are tiny


def forward_thread(name: str) -> ThreadPoolExecutor:
    """The one thread that runs a model's forward passes, first come first served.

    A caller submits a pass only when its last has finished, so concurrent callers take turns, and however
    many they are, the model uses one thread budget.
    """
    return ThreadPoolExecutor(max_workers=1, thread_name_prefix=f"{name}-forward")
