"""Loads an embedder or a reranker: on our kernels if they compute it, and otherwise through transformers."""

from dataclasses import replace
from pathlib import Path

from app.config import EmbedderConfig, RerankerConfig
from app.encoders.native.adapters import load_source
from app.encoders.native.model import NativeModel
from app.encoders.native.saved_modules import NotNativeError
from app.encoders.tasks import Task
from app.errors import LoadError

_NO_ONNX = "Only a router runs on ONNX Runtime, so `runtime: onnx` means `auto` here. Remove it."


def load_task(
    config: EmbedderConfig | RerankerConfig, folder: Path, threads: int
) -> tuple[Task, NativeModel | None]:
    """Return the base model's task, and the model that it runs on if that is native."""
    task, model = _load(config, folder, threads)
    if config.runtime == "onnx":
        task.info = replace(task.info, warnings=(*task.info.warnings, _NO_ONNX))
    return task, model


def _load(
    config: EmbedderConfig | RerankerConfig, folder: Path, threads: int
) -> tuple[Task, NativeModel | None]:
    reason = "it is a custom module, or has `runtime: eager`"
    if config.runtime != "eager" and not getattr(config, "factory", None):
        try:
            return load_source(config, folder, threads)
        except NotNativeError as error:
            reason = error.reason
    if pooling := getattr(config, "pooling", None):
        raise LoadError(f"`pooling: {pooling}` needs a model that runs on our kernels, and {reason}.")
    from app.encoders.fallback import load_fallback  # its imports take seconds

    return load_fallback(config, folder, threads), None
