"""Captures work as CUDA graphs, for decoders and for routers. It does not need Triton."""

import threading
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")
_lock = threading.Lock()  # a process may capture only one graph at a time


class GraphPool:
    """The memory pool and the stream that one model's graphs share."""

    def __init__(self) -> None:
        # cuBLAS keeps a workspace for each stream, and frees it with any graph of that stream.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(
        self, launch: Callable[[], T], warm_up: Callable[[], object]
    ) -> tuple[torch.cuda.CUDAGraph, T]:
        """Return the graph of `launch`, and its result. `warm_up` must compile and tune all that it runs."""
        graph = torch.cuda.CUDAGraph()
        with _lock:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                warm_up()
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    return graph, launch()
