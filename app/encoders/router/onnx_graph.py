"""Runs a model on ONNX Runtime, and caches its export. Only exporting imports torch."""

import shutil
import warnings
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime
from numpy.typing import NDArray

from app.encoders.micro_batches import FloatArray
from app.sources import cache_entry, fingerprint
from app.sources.folders import staged

if TYPE_CHECKING:
    import torch

LIBRARIES = ["roundhouse-serve", "torch", "transformers", "sentence-transformers", "onnx", "onnxruntime"]
GRAPH_FILE = "model.onnx"
Inputs = Mapping[str, NDArray[Any]]


class OnnxGraph:
    """An ONNX Runtime session. One graph serves all input shapes, so the weights are in memory once."""

    def __init__(self, folder: Path, threads: int) -> None:
        self.folder = folder
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.inter_op_num_threads = 1
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, cores are shared
        options.log_severity_level = 4  # its errors are raised too, and some checks are expected to fail
        self._session = onnxruntime.InferenceSession(
            folder / GRAPH_FILE, options, providers=["CPUExecutionProvider"]
        )
        self._inputs = [node.name for node in self._session.get_inputs()]  # unused ones are not exported

    def run(self, inputs: Inputs) -> FloatArray:
        outputs: FloatArray = self._session.run(None, {name: inputs[name] for name in self._inputs})[0]
        return outputs


def load_graph(
    module: "torch.nn.Module", key: str, sample: Inputs, threads: int, verify: Callable[[OnnxGraph], None]
) -> OnnxGraph:
    """Load a module's graph from the cache, or export it first. It may raise any exception.

    `key` identifies the weights and the computation. `verify` raises unless a graph computes that.
    """
    entry = cache_entry("onnx", fingerprint([], key, *map(version, LIBRARIES)))
    if entry.exists():
        try:
            verify(graph := OnnxGraph(entry, threads))
            return graph
        except Exception:  # it is damaged, and a fresh export will either repair it or give the real cause
            shutil.rmtree(entry, ignore_errors=True)

    # An entry is a folder, as a large graph keeps its weights beside it. It is verified before it appears.
    with staged(entry) as staging:
        staging.mkdir()
        _export(module, staging / GRAPH_FILE, sample)
        verify(graph := OnnxGraph(staging, threads))
    graph.folder = entry
    return graph


def _export(module: "torch.nn.Module", file: Path, sample: Inputs) -> None:
    import torch

    # Tracing is several times quicker than `torch.export`. It can bake in a shape, which it warns of at
    # length. The verification finds out whether it did.
    axes = {name: {0: "turns"} if name == "features" else {0: "rows", 1: "tokens"} for name in sample}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module,
            tuple(map(torch.from_numpy, sample.values())),
            str(file),
            dynamo=False,
            input_names=list(sample),
            output_names=["outputs"],
            dynamic_axes=axes | {"outputs": {0: "answers"}},
        )
