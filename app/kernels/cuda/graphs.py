"""A decoder's layers as CUDA graphs, one for each bucket with adapters and one without."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from app.kernels.cuda.plan import BUCKETS, Plan, largest_table
from app.kernels.interface import Layers, Rows

HIGHEST_RANK = 256  # that a graph has scratch memory for

Work = Callable[[], object]
_capturing = threading.Lock()  # a process may capture only one graph at a time


class Graphs:
    """A graph reads its rows and its plan from fixed buffers. The plan gives adapters by address, so they
    come and go without a new capture. A step that fits no graph is launched kernel by kernel."""

    def __init__(
        self, layers: Layers, width: int, positions: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._layers = layers
        self._x = torch.zeros(BUCKETS[-1], width, device=device, dtype=dtype)
        self._table = torch.zeros(largest_table(positions), device=device, dtype=torch.long)
        self._replays: dict[tuple[int, bool], Work] = {}

        layers(self._x[:1], Plan.blank(None, HIGHEST_RANK, device))  # compiles the kernels of prefill
        capture = recorder(device)
        for bucket in reversed(BUCKETS):  # the smaller ones then fit the memory that the largest took
            for rank in (HIGHEST_RANK, 0):
                plan = Plan.blank(bucket, rank, device).moved_to(self._table)
                self._replays[bucket, bool(rank)] = capture(partial(layers, self._x[:bucket], plan))

    def __call__(self, x: Rows, plan: Plan) -> Rows:
        if plan.bucket is None or plan.rank > HIGHEST_RANK:
            return self._layers(x, plan)
        self._x[: len(x)] = x
        self._table[: len(plan.table)] = plan.table
        self._replays[plan.bucket, bool(plan.rank)]()
        return x.copy_(self._x[: len(x)])


def recorder(device: torch.device) -> Callable[[Work], Work]:
    """Turns work into its replay. Triton's interpreter has no graphs, and just runs it again."""
    if device.type != "cuda":
        return lambda work: work
    # A stream of its own: cuBLAS keeps a workspace for each, which goes when any graph of that stream does.
    return partial(_capture, torch.cuda.graph_pool_handle(), torch.cuda.Stream())


def _capture(pool: Any, stream: torch.cuda.Stream, work: Work) -> Work:
    graph = torch.cuda.CUDAGraph()
    with _capturing:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()  # nothing may be compiled or tuned during a capture
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                work()
    return lambda: graph.replay()  # looked up each time, so that benchmarks.gpu can count the replays
