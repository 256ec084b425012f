"""Captures a decoder's layers as CUDA graphs: for each bucket, kind of adapter, and steering or none."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from app.kernels.cuda.metadata import BUCKETS, CudaMetadata, max_table_size
from app.kernels.graph_capture import GraphPool
from app.kernels.interface import Activations, LayerStack

WARM_UP_ROWS = (1, 48, 272)  # steps of prefill are not captured, but their kernels are compiled
MAX_RANK = 256  # the highest LoRA rank that a graph has scratch memory for
ADAPTER_KINDS = ((MAX_RANK, True), (MAX_RANK, False), (0, False))  # the rank, and whether any is a DoRA

Launch = Callable[[], object]


class CudaGraphRunner:
    """A stack of layers that replays a CUDA graph if one fits the step, and otherwise runs eagerly.

    A graph reads its input and its metadata from fixed buffers. The metadata refers to adapters by address,
    so adapters can be loaded and evicted without a new capture.
    """

    def __init__(
        self,
        layers: LayerStack,
        hidden_size: int,
        max_model_len: int,
        num_directions: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._layers = layers
        self._x = torch.zeros(BUCKETS[-1], hidden_size, device=device, dtype=dtype)
        self._table = torch.zeros(max_table_size(max_model_len), device=device, dtype=torch.long)
        self._window_table = torch.zeros_like(self._table)
        self._scales = torch.zeros(BUCKETS[-1], num_directions, device=device, dtype=torch.float32)
        self._replays: dict[tuple[int | None, bool, bool, bool], Launch] = {}  # by `_graph_key`

        for rows, has_dora in product(WARM_UP_ROWS, (False, True)) if device.type == "cuda" else ():
            dummy = CudaMetadata.dummy(rows, MAX_RANK, has_dora, device, is_prefill=True)
            layers(self._x.new_zeros(rows, hidden_size), dummy)
        capture = graph_capturer(device)
        for bucket in reversed(BUCKETS):  # the smaller ones then fit the memory that the largest took
            for kind, is_steered in product(ADAPTER_KINDS, (True, False) if num_directions else (False,)):
                dummy = CudaMetadata.dummy(bucket, *kind, device)
                metadata = replace(
                    dummy.copy_to(self._table),
                    windowed=dummy.copy_to(self._window_table),
                    steering=self._scales[:bucket] if is_steered else None,
                )
                launch = partial(_run_in_place, layers, self._x[:bucket], metadata)
                self._replays[_graph_key(metadata)] = capture(launch)

    def __call__(self, x: Activations, metadata: CudaMetadata) -> Activations:
        replay = self._replays.get(_graph_key(metadata))
        if replay is None or metadata.rank > MAX_RANK:
            return self._layers(x, metadata)
        self._x[: len(x)] = x
        self._table[: len(metadata.table)] = metadata.table
        window_table = (metadata.windowed or metadata).table
        self._window_table[: len(window_table)] = window_table
        if metadata.steering is not None:
            self._scales[: len(x)] = metadata.steering
        replay()
        return x.copy_(self._x[: len(x)])


def _graph_key(metadata: CudaMetadata) -> tuple[int | None, bool, bool, bool]:
    return metadata.bucket, bool(metadata.rank), metadata.has_dora, metadata.steering is not None


def _run_in_place(layers: LayerStack, x: Activations, metadata: CudaMetadata) -> None:
    x.copy_(layers(x, metadata))


def graph_capturer(device: torch.device) -> Callable[[Launch], Launch]:
    """Return a function that captures a launch and returns its replay. The interpreter just reruns it."""
    if device.type != "cuda":
        return lambda launch: launch
    return partial(_capture, GraphPool())


def _capture(pool: GraphPool, launch: Launch) -> Launch:
    graph, _ = pool.capture(launch, warm_up=launch)
    return lambda: graph.replay()  # looked up each time, so that benchmarks.gpu can count the replays
