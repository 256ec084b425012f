"""A network on a GPU: compiled by `torch.compile`, and recorded as a CUDA graph for each shape it can meet.

The graphs are recorded here rather than by `mode="reduce-overhead"`, which leaves dynamo's guards and a
thread's own tree of graphs on the path of every call. A replay runs none of the model's Python, so no
request can reach the compiler, whatever its thread or grad mode.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from app.encoders.classifier.network import EagerNetwork, Probe
from app.encoders.passes import Vectors
from app.encoders.router.turns import Batch


class Shape(NamedTuple):
    turns: int
    tokens: int

    @classmethod
    def of(cls, batch: Batch) -> "Shape":
        return cls(len(batch.features), batch.ids.shape[1])


def graph_shapes(most_turns: dict[int, int]) -> list[Shape]:
    """For each bucket, the powers of two below its fullest pass, and that pass."""
    return [
        Shape(min(2**power, most), bucket)
        for bucket, most in most_turns.items()
        for power in range((most - 1).bit_length() + 1)
    ]


class Graph(NamedTuple):
    """A recording reads and writes the same memory at every replay."""

    recording: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]  # one for each of a batch's arrays
    outputs: torch.Tensor  # [turns, outputs]

    def replay(self, batch: Batch) -> Vectors:
        arrays: tuple[NDArray[Any], ...] = batch
        for place, array in zip(self.inputs, arrays, strict=True):
            # Spare rows repeat the real ones: a row of nothing but padding may give NaN.
            place.copy_(torch.from_numpy(np.resize(array, tuple(place.shape))))
        self.recording.replay()
        # The graphs share their memory, so the next replay of any of them may overwrite this.
        return self.outputs[: len(batch.features)].to("cpu", copy=True).numpy()


class CompiledNetwork:
    """Has a graph for the shape of each probe, or raises. It takes one call at a time."""

    def __init__(self, eager: EagerNetwork, probes: list[Probe]) -> None:
        self.eager = eager  # the graphs hold only the addresses of its weights
        self._forward = torch.compile(
            eager.rows,
            fullgraph=True,  # or a Python `if` on a tensor's value would be recorded as it fell that once
            dynamic=False,  # but for the dimensions that `_inputs` marks
            options={"compile_threads": 1},  # no pool of worker processes to outlive the load
        )
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        graphs = {}
        # A model that cannot be compiled for free dimensions is compiled for each shape, however many.
        unlimited = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
        with torch._dynamo.config.patch(unlimited), torch.no_grad():
            # Largest first, so that the others fit in the memory that it leaves in the pool.
            for batch in sorted((probe.batch for probe in probes), key=lambda batch: -batch.ids.size):
                graphs[Shape.of(batch)] = self._record(batch, stream, pool)
        self._graphs = dict(sorted(graphs.items()))
        for probe in probes:
            probe.verify(self)

    def __call__(self, batch: Batch) -> Vectors:
        turns, tokens = Shape.of(batch)
        for shape, graph in self._graphs.items():
            if shape.tokens == tokens and shape.turns >= turns:
                return graph.replay(batch)
        raise ValueError(f"no graph holds {turns} turns of {tokens} tokens")

    def _record(self, batch: Batch, stream: torch.cuda.Stream, pool: torch.cuda._POOL_HANDLE) -> Graph:
        inputs, recording = _inputs(batch, self.eager.device), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self._forward(*inputs)  # compiles, tunes kernels and allocates workspaces
            with _refusing_to_wait():
                self._forward(*inputs)
            with torch.cuda.graph(recording, pool, stream, capture_error_mode="thread_local"):
                outputs = self._forward(*inputs)
        return Graph(recording, inputs, outputs)


def _inputs(batch: Batch, device: torch.device) -> list[torch.Tensor]:
    """With the rows reversed, so that a graph which ignores its inputs fails its probe."""
    ids, mask, features = (torch.from_numpy(array).flip(0).to(device) for array in batch)
    # Free dimensions let one compilation, which takes far longer than a recording, serve many shapes.
    for tensor, dimensions in (ids, [0, 1]), (mask, [0, 1]), (features, [0]):
        torch._dynamo.maybe_mark_dynamic(tensor, dimensions)
    return [ids, mask, features]


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Waiting for the GPU breaks a recording, and a broken one may leave CUDA unfit for the eager model."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
