"""CUDA graphs for a machine that has none, under the real `torch.compile`.

As on a GPU, a replay runs what was recorded and no Python of the model's, reads the tensors that it was
recorded with, and writes over its last outputs. It also spoils every other graph's, as a shared pool may.
"""

from contextlib import contextmanager
from functools import partial
from unittest.mock import create_autospec

import torch

from app.encoders.classifier import classifier

IDLE = ["Stream", "stream", "graph_pool_handle", "synchronize", "get_sync_debug_mode", "set_sync_debug_mode"]


class Recording:
    def __init__(self, card):
        self.card = card
        self.calls = []

    def replay(self):
        self.card.before_replay()
        for output in self.card.outputs:
            output.fill_(torch.nan)
        for run, inputs, outputs in self.calls:
            self.card.replayed.append(next(tuple(x.shape) for x in inputs if is_ids(x)))
            with torch.no_grad():
                for place, value in zip(outputs, run(*inputs), strict=True):
                    place.copy_(self.card.distort(value, self.card.replayed[-1]))


class Card:
    """Makes every router that does not ask for `runtime: eager` a compiled one."""

    def __init__(self, patch, budget=64):
        self.compilations = 0
        self.replayed = []  # the shape of the ids, at each replay
        self.outputs = []
        self._recording = None
        for name in IDLE:
            patch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name)))
        torch.cuda.stream.side_effect = self._on_stream
        patch.setattr(torch.cuda, "graph", create_autospec(torch.cuda.graph, side_effect=self._record))
        patch.setattr(torch.cuda, "CUDAGraph", partial(Recording, self))
        patch.setattr(torch, "compile", partial(torch.compile, backend=self._backend))
        pick = classifier._pick_runtime
        patch.setattr(classifier, "_pick_runtime", lambda c, _, dtype: pick(c, torch.device("cuda"), dtype))
        patch.setattr(classifier, "token_budget", lambda _: budget)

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
            if self._recording:
                self._recording.calls.append((lowered, inputs, outputs))
                self.outputs += outputs
            return outputs

        return run

    @contextmanager
    def _on_stream(self, stream):
        yield

    @contextmanager
    def _record(self, recording, *_, **__):
        self._recording = recording
        try:
            yield
        finally:
            self._recording = None


def is_ids(value):
    return isinstance(value, torch.Tensor) and value.dtype == torch.int64 and value.ndim == 2
