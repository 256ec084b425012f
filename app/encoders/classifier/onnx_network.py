"""A network on ONNX Runtime: exported once, cached, and checked against the eager model at every load."""

import shutil
import tempfile
import warnings
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import onnxruntime
import torch

from app.encoders.classifier.network import EagerNetwork, Probe
from app.encoders.passes import Vectors
from app.encoders.router.turns import Batch
from app.sources import cache_folder, fingerprint

LIBRARIES = ["roundhouse-serve", "torch", "transformers", "sentence-transformers", "onnx", "onnxruntime"]
GRAPH = "model.onnx"


class OnnxNetwork:
    """One graph serves all buckets, so the weights are in memory once."""

    def __init__(self, graph: Path, threads: int, probes: list[Probe]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.inter_op_num_threads = 1
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, cores are shared
        options.log_severity_level = 4  # its errors are raised too, and some probes are meant to fail
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._inputs = [given.name for given in self._session.get_inputs()]  # unused ones are not exported
        for probe in probes:
            probe.verify(self)

    def __call__(self, batch: Batch) -> Vectors:
        outputs: Vectors = self._session.run(None, {name: getattr(batch, name) for name in self._inputs})[0]
        return outputs.reshape(len(batch.features), -1)


def compile_network(eager: EagerNetwork, threads: int, probes: list[Probe]) -> OnnxNetwork:
    """Raises whatever goes wrong."""
    cache = cache_folder("onnx")
    entry = cache / fingerprint([], eager.weights, type(eager.module).__name__, *map(version, LIBRARIES))
    if entry.exists():
        try:
            return OnnxNetwork(entry / GRAPH, threads, probes)
        except Exception:  # damaged on disk: a fresh export will either mend it or give the real cause
            shutil.rmtree(entry, ignore_errors=True)

    # An entry is a folder, as a large graph keeps its weights beside it. It appears whole and verified.
    with tempfile.TemporaryDirectory(dir=cache, prefix=".export-") as scratch:
        draft = Path(scratch, "entry")
        draft.mkdir()
        _export(eager, draft / GRAPH, probes[0].batch)
        network = OnnxNetwork(draft / GRAPH, threads, probes)
        with suppress(OSError):  # another replica got there first
            draft.rename(entry)
    return network


def _export(eager: EagerNetwork, graph: Path, sample: Batch) -> None:
    # Tracing is several times quicker than `torch.export`. It can bake in a shape, which it warns of at
    # length; the probes find out whether it did.
    free = {0: "rows", 1: "tokens"}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            eager,
            tuple(map(torch.from_numpy, sample)),
            str(graph),
            dynamo=False,
            input_names=list(Batch._fields),
            output_names=["outputs"],
            dynamic_axes={"ids": free, "mask": free, "features": {0: "turns"}, "outputs": {0: "answers"}},
        )
