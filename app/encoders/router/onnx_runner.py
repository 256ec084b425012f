"""Runs a router's model on ONNX Runtime. The export is cached, and checked against eager at every load."""

import shutil
import tempfile
import warnings
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import onnxruntime
import torch

from app.encoders.micro_batches import FloatArray
from app.encoders.router.eager_runner import EagerRunner
from app.encoders.router.inputs import RouterBatch
from app.encoders.router.parity import ParityCheck
from app.sources import cache_folder, fingerprint

LIBRARIES = ["roundhouse-serve", "torch", "transformers", "sentence-transformers", "onnx", "onnxruntime"]
GRAPH_FILE = "model.onnx"


class OnnxRunner:
    """An ONNX Runtime session that passed the parity checks.

    One graph serves all buckets, so the weights are in memory once.
    """

    def __init__(self, graph: Path, threads: int, checks: list[ParityCheck]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.inter_op_num_threads = 1
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, cores are shared
        options.log_severity_level = 4  # its errors are raised too, and some checks are expected to fail
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._inputs = [node.name for node in self._session.get_inputs()]  # unused ones are not exported
        for check in checks:
            check.verify(self)

    def __call__(self, batch: RouterBatch) -> FloatArray:
        feed = {name: getattr(batch, name) for name in self._inputs}
        outputs: FloatArray = self._session.run(None, feed)[0]
        return outputs.reshape(len(batch.features), -1)


def load_onnx_runner(eager: EagerRunner, threads: int, checks: list[ParityCheck]) -> OnnxRunner:
    """Load the model's graph from the cache, or export it first. It may raise any exception."""
    cache = cache_folder("onnx")
    # The module's class name is part of the key, so renaming an encoder class invalidates its exports.
    entry = cache / fingerprint([], eager.fingerprint, type(eager.module).__name__, *map(version, LIBRARIES))
    if entry.exists():
        try:
            return OnnxRunner(entry / GRAPH_FILE, threads, checks)
        except Exception:  # it is damaged, and a fresh export will either repair it or give the real cause
            shutil.rmtree(entry, ignore_errors=True)

    # An entry is a folder, as a large graph keeps its weights beside it. It is verified before it appears.
    with tempfile.TemporaryDirectory(dir=cache, prefix=".export-") as scratch:
        staging = Path(scratch, "entry")
        staging.mkdir()
        _export(eager, staging / GRAPH_FILE, checks[0].batch)
        runner = OnnxRunner(staging / GRAPH_FILE, threads, checks)
        with suppress(OSError):  # another replica got there first
            staging.rename(entry)
    return runner


def _export(eager: EagerRunner, graph: Path, sample: RouterBatch) -> None:
    # Tracing is several times quicker than `torch.export`. It can bake in a shape, which it warns of at
    # length. The parity checks find out whether it did.
    axes = {0: "rows", 1: "tokens"}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            eager,
            tuple(map(torch.from_numpy, sample)),
            str(graph),
            dynamo=False,
            input_names=list(RouterBatch._fields),
            output_names=["outputs"],
            dynamic_axes={"ids": axes, "mask": axes, "features": {0: "turns"}, "outputs": {0: "answers"}},
        )
