"""Caches a router that runs on ONNX Runtime, so that its next start needs neither torch nor transformers.

Importing those takes more time and memory than the model does. An entry is a pickle of all that serving
needs: the tokenizer, the settings, the fitted head, and the name and hash of the graph.
"""

import io
import os
import pickle
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from app.config import AdapterHostConfig, QueueConfig, RouterConfig, Routing
from app.encoders.models.files import model_files
from app.encoders.router.onnx_graph import LIBRARIES, OnnxGraph
from app.sources import cache_entry, fingerprint
from app.sources.caches import load_entry, save_entry

# The config's keys that do not change the model.
_OTHER_KEYS = {"source", "revision", "device", "threads", "decision_log", "when_unavailable"}
_OTHER_KEYS |= {*QueueConfig.model_fields, *Routing.model_fields, *AdapterHostConfig.model_fields}


def can_use_onnx(config: RouterConfig) -> bool:
    """Whether a model runs on a CPU in float32, with no code or kernels but those of the libraries."""
    is_plain = not (config.quantization or config.trust_remote_code or config.factory)
    if not (is_plain and config.runtime in ("auto", "onnx") and config.dtype in ("auto", "float32")):
        return False
    if config.device != "auto":
        return config.device == "cpu"
    if sys.platform == "linux" and os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # Ray gave it no GPU
        return True
    from app.kernels.devices import pick_device

    return pick_device(config).type == "cpu"


class ModelCache:
    """The cache's entry for one model. A change to its files, its config or the code gives another."""

    def __init__(self, config: RouterConfig, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._file = self._find_entry()

    def load(self, threads: int) -> Any:
        """Return the model, or None if the entry or its graph is missing or damaged."""

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, graph: tuple[str, str]) -> OnnxGraph:
                name, digest = graph
                if _digest(folder := cache_entry("onnx", name)) != digest:
                    raise ValueError("the graph has changed")
                return OnnxGraph(folder, threads)

        with suppress(OSError, ValueError):
            if self._file and (payload := load_entry(self._file)):
                return Unpickler(io.BytesIO(payload)).load()
        return None

    def save(self, model: object) -> None:
        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> tuple[str, str] | None:
                return (value.folder.name, _digest(value.folder)) if isinstance(value, OnnxGraph) else None

        if not self._file or self._file != self._find_entry():  # the files changed while it was loading
            return
        with suppress(OSError):  # the graph may not have been cached
            Pickler(payload := io.BytesIO()).dump(model)
            save_entry(self._file, payload.getvalue())

    def _find_entry(self) -> Path | None:
        """Return the entry's file, or None if there can be no cache."""
        config, folder, package = self._config, self._folder, Path(__file__).parents[1]
        examples = [Path(path).expanduser()] if (path := config.examples) else []
        code = [*package.rglob("*.py"), *package.with_name("messages").glob("*.py")]
        with suppress(OSError, PackageNotFoundError):
            files = map(fingerprint, [model_files(folder), model_files(folder / "encoder"), examples, code])
            versions = map(version, [*LIBRARIES, "tokenizers", "numpy"])
            key = fingerprint([], *files, *versions, config.model_dump_json(exclude=_OTHER_KEYS))
            return cache_entry("encoders", key)
        return None


def _digest(folder: Path) -> str:
    return fingerprint(folder.iterdir())
