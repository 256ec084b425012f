"""CUDA graphs for a machine that has none, under the real `torch.compile`.

As on a GPU, a replay runs what was captured and no Python of the model's, reads the tensors that it was
captured with, and writes over its last outputs. It also overwrites every other graph's, as a shared pool may.
"""

from contextlib import contextmanager
from functools import partial
from unittest.mock import create_autospec

import torch

from app.encoders.router import runtimes

NO_OPS = [
    "Stream",
    "stream",
    "graph_pool_handle",
    "current_stream",
    "get_sync_debug_mode",
    "set_sync_debug_mode",
]


class FakeGraph:
    def __init__(self, gpu):
        self.gpu = gpu
        self.calls = []

    def replay(self):
        self.gpu.before_replay()
        for output in self.gpu.outputs:
            output.fill_(torch.nan)
        for run, inputs, outputs in self.calls:
            self.gpu.replayed.append(next(tuple(x.shape) for x in inputs if is_ids(x)))
            with torch.no_grad():
                for buffer, value in zip(outputs, run(*inputs), strict=True):
                    buffer.copy_(self.gpu.distort(value, self.gpu.replayed[-1]))


class FakeGpu:
    """Makes every router that does not ask for `runtime: eager` a compiled one."""

    def __init__(self, patch, budget=64):
        self.compilations = 0
        self.replayed = []  # the shape of the ids, at each replay
        self.outputs = []
        self._capturing = None
        for name in NO_OPS:
            patch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name)))
        torch.cuda.stream.side_effect = self._on_stream
        patch.setattr(torch.cuda, "graph", create_autospec(torch.cuda.graph, side_effect=self._capture))
        patch.setattr(torch.cuda, "CUDAGraph", partial(FakeGraph, self))
        patch.setattr(torch, "compile", partial(torch.compile, backend=self._backend))
        pick = runtimes._pick_runtime
        patch.setattr(runtimes, "_pick_runtime", lambda c, _, dtype: pick(c, torch.device("cuda"), dtype))
        patch.setattr(runtimes, "token_budget", lambda _: budget)

    def before_replay(self):
        """For a test to replace."""

    def distort(self, outputs, shape):
        """For a test to replace."""
        return outputs

    def lower(self, graph, examples, options):
        """The compiler proper. Running the traced graph as it is takes no time."""
        return graph

    def _backend(self, graph, examples, options):
        self.compilations += 1
        lowered = self.lower(graph, examples, options)

        def run(*inputs):
            outputs = lowered(*inputs)
            if self._capturing:
                self._capturing.calls.append((lowered, inputs, outputs))
                self.outputs += outputs
            return outputs

        return run

    @contextmanager
    def _on_stream(self, stream):
        yield

    @contextmanager
    def _capture(self, graph, *_, **__):
        self._capturing = graph
        try:
            yield
        finally:
            self._capturing = None


def is_ids(value):
    return isinstance(value, torch.Tensor) and value.dtype == torch.int64 and value.ndim == 2
