"""An encoder on ONNX Runtime: exported once, cached, and checked against the eager model at every load."""

import shutil
import tempfile
import warnings
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch

from app.encoding.encoder import Encoder
from app.encoding.passes import Ids, Vectors
from app.sources import cache_folder, fingerprint

LIBRARIES = ["roundhouse-serve", "torch", "transformers", "sentence-transformers", "onnx", "onnxruntime"]
GRAPH = "model.onnx"


class Probe(NamedTuple):
    """An input, and what the eager model makes of it."""

    ids: Ids
    mask: Ids
    expected: Vectors


class OnnxNetwork:
    """One graph serves all buckets, so the weights are in memory once."""

    def __init__(self, graph: Path, threads: int, probes: list[Probe]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.inter_op_num_threads = 1
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, cores are shared
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        for probe in probes:
            self._verify(probe)

    def __call__(self, ids: Ids, mask: Ids) -> Vectors:
        vectors: Vectors = self._session.run(None, {"ids": ids, "mask": mask})[0]
        return vectors

    def _verify(self, probe: Probe) -> None:
        error = np.abs(self(probe.ids, probe.mask) - probe.expected).max()
        if not error <= 1e-3 * np.abs(probe.expected).max():
            raise ValueError(f"it differs from the eager model by {error:.2g} at {probe.ids.shape[1]} tokens")


def compile_encoder(encoder: Encoder, weights: str, threads: int, probes: list[Probe]) -> OnnxNetwork:
    """Raises whatever goes wrong. `weights` is the fingerprint of the encoder's files."""
    cache = cache_folder("onnx")
    entry = cache / fingerprint([], weights, type(encoder).__name__, *map(version, LIBRARIES))
    if entry.exists():
        try:
            return OnnxNetwork(entry / GRAPH, threads, probes)
        except Exception:  # damaged on disk: a fresh export will either mend it or give the real cause
            shutil.rmtree(entry, ignore_errors=True)

    # An entry is a folder, as a large graph keeps its weights beside it. It appears whole and verified.
    with tempfile.TemporaryDirectory(dir=cache, prefix=".export-") as scratch:
        draft = Path(scratch, "entry")
        draft.mkdir()
        _export(encoder, draft / GRAPH, probes[0])
        network = OnnxNetwork(draft / GRAPH, threads, probes)
        with suppress(OSError):  # another replica got there first
            draft.rename(entry)
    return network


def _export(encoder: Encoder, graph: Path, sample: Probe) -> None:
    # Tracing is several times quicker than `torch.export`. It can bake in a shape, which it warns of at
    # length; the probes find out whether it did.
    free = {0: "rows", 1: "tokens"}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            encoder,
            (torch.from_numpy(sample.ids), torch.from_numpy(sample.mask)),
            str(graph),
            dynamo=False,
            input_names=["ids", "mask"],
            output_names=["vectors"],
            dynamic_axes={"ids": free, "mask": free, "vectors": {0: "rows"}},
        )
