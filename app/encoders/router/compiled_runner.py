"""Runs a router's model on a GPU: compiled by `torch.compile`, and captured as a CUDA graph for each shape.

The graphs are captured here rather than by `mode="reduce-overhead"`, which leaves dynamo's guards and a
thread-local tree of graphs on the path of every call. A replay runs none of the model's Python, so no
request can reach the compiler, whatever its thread or grad mode.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from app.encoders.micro_batches import FloatArray
from app.encoders.router.eager_runner import EagerRunner
from app.encoders.router.inputs import RouterBatch
from app.encoders.router.parity import ParityCheck
from app.kernels.graph_capture import GraphPool


def capture_shapes(max_batch_sizes: dict[int, int]) -> list[tuple[int, int]]:
    """Return each (batch size, bucket) to capture: a bucket's largest batch, and the powers of two below."""
    return [
        (min(2**power, largest), bucket)
        for bucket, largest in max_batch_sizes.items()
        for power in range((largest - 1).bit_length() + 1)
    ]


class RouterGraph(NamedTuple):
    """A CUDA graph, with the static buffers that every replay reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]  # one for each of a batch's arrays
    outputs: torch.Tensor  # [batch_size, outputs]

    def replay(self, batch: RouterBatch) -> FloatArray:
        arrays: tuple[NDArray[Any], ...] = batch
        for buffer, array in zip(self.inputs, arrays, strict=True):
            # Spare rows repeat the real ones, because a row of nothing but padding may give NaN.
            buffer.copy_(torch.from_numpy(np.resize(array, tuple(buffer.shape))))
        self.graph.replay()
        # The graphs share a memory pool, so the next replay of any of them may overwrite the outputs.
        return self.outputs[: len(batch.features)].to("cpu", copy=True).numpy()


class CompiledRunner:
    """A set of CUDA graphs, one for the shape of each parity check. It takes one call at a time.

    The constructor raises unless every graph is captured and passes its check.
    """

    def __init__(self, eager: EagerRunner, checks: list[ParityCheck]) -> None:
        self.eager = eager  # the graphs hold only the addresses of its weights
        self._forward = torch.compile(
            eager.forward_flat,
            fullgraph=True,  # or a Python `if` on a tensor's value would always take the captured branch
            dynamic=False,  # except for the dimensions that `_static_inputs` marks
            options={"compile_threads": 1},  # so that no pool of worker processes outlives the load
        )
        pool, graphs = GraphPool(), {}
        # A model that cannot be compiled with dynamic shapes is compiled for each shape, however many.
        unlimited = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
        with torch._dynamo.config.patch(unlimited), torch.no_grad():
            # The largest goes first, so that the others fit in the memory that it leaves in the pool.
            for batch in sorted((check.batch for check in checks), key=lambda batch: -batch.ids.size):
                graphs[batch.shape] = self._capture(batch, pool)
        self._graphs = dict(sorted(graphs.items()))
        for check in checks:
            check.verify(self)

    def __call__(self, batch: RouterBatch) -> FloatArray:
        batch_size, length = batch.shape
        for (graph_batch_size, bucket), graph in self._graphs.items():
            if bucket == length and graph_batch_size >= batch_size:
                return graph.replay(batch)
        raise ValueError(f"no graph holds {batch_size} turns of {length} tokens")

    def _capture(self, batch: RouterBatch, pool: GraphPool) -> RouterGraph:
        inputs = _static_inputs(batch, self.eager.device)

        def warm_up() -> None:
            self._forward(*inputs)  # compiles, tunes kernels and allocates workspaces
            with _raise_on_sync():
                self._forward(*inputs)

        graph, outputs = pool.capture(lambda: self._forward(*inputs), warm_up)
        return RouterGraph(graph, inputs, outputs)


def _static_inputs(batch: RouterBatch, device: torch.device) -> list[torch.Tensor]:
    """Return a graph's input buffers. Their rows are reversed, so that a graph which ignores them fails."""
    ids, mask, features = (torch.from_numpy(array).flip(0).to(device) for array in batch)
    # Dynamic dimensions let one compilation, which takes far longer than a capture, serve many shapes.
    for tensor, dimensions in (ids, [0, 1]), (mask, [0, 1]), (features, [0]):
        torch._dynamo.maybe_mark_dynamic(tensor, dimensions)
    return [ids, mask, features]


@contextmanager
def _raise_on_sync() -> Iterator[None]:
    """Raise on a host-device sync. One would break a capture, which may leave CUDA unusable for eager."""
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)
