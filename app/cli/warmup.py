"""Loads a model once without Ray, to cache its compiled kernels, ONNX graph and file hashes."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import Any

import torch

from app.cli.downloads import Download
from app.config import GeneratorConfig, LocalConfig
from app.encoders.batcher import EncoderBatcher
from app.encoders.classifier import Classifier
from app.encoders.embedder import Embedder
from app.encoders.reranker import Reranker
from app.engine.async_engine import AsyncEngine
from app.errors import LoadError, RoundhouseError
from app.kernels.memory import return_memory
from app.messages import AdapterFiles, AdapterState
from app.sources.adapter_files import adapter_digest

_ENCODERS: dict[str, type[EncoderBatcher[Any]]] = {
    "embedder": Embedder,
    "reranker": Reranker,
    "router": Classifier,
}
_THREADS = torch.get_num_threads()  # before any model sets its own


def warm_up(name: str, model: LocalConfig, downloads: dict[str, Download], wants_gpu: bool) -> None:
    """Load the model on the device that it will be served on, print its warnings, and free it."""
    if not model.source:  # a router that asks another model
        return
    if wants_gpu and not torch.cuda.is_available():
        print(f"'{name}' is downloaded. It needs a GPU, so it will compile when it is first served.")
        return
    if model.device == "auto" and not wants_gpu and torch.cuda.is_available():
        model = model.model_copy(update={"device": "cpu"})  # Ray will hide the GPU from its replicas
    print(f"Compiling '{name}'")
    try:
        warnings = _load(name, model, downloads)
    except RoundhouseError:
        raise
    except Exception as error:  # a damaged model fails in many ways
        raise LoadError(f"{type(error).__name__}: {' '.join(str(error).split())}") from error
    for warning in warnings:
        print(f"Warning: {warning}")
    return_memory()


def _load(name: str, model: LocalConfig, downloads: dict[str, Download]) -> tuple[str, ...]:
    """Load the model, and return its warnings."""
    folder, threads = downloads[model.source].folder, model.threads or _THREADS
    if not isinstance(model, GeneratorConfig):
        encoder = _ENCODERS[model.kind](name, model, folder, threads)
        asyncio.run(_check_adapters(name, model, downloads, encoder.load_adapters, encoder.adapters.states))
        return encoder.info.warnings
    draft = downloads[model.draft_model].folder if model.draft_model else None
    without_disk = model.model_copy(update={"disk_cache": None})  # the folder may exist only on the server
    with closing(AsyncEngine(name, without_disk, folder, threads, draft)) as generator:
        asyncio.run(_check_adapters(name, model, downloads, generator.preload, generator.adapter_states))
        return generator.info.warnings


async def _check_adapters(
    name: str,
    model: LocalConfig,
    downloads: dict[str, Download],
    load: Callable[[list[AdapterFiles]], Awaitable[object]],
    states: Callable[[], dict[str, AdapterState]],
) -> None:
    """Load each adapter, so that a bad one fails here, where another can still be downloaded."""
    for key, adapter in model.adapters.items():
        download = downloads[adapter.source]
        files = AdapterFiles(name, adapter.source, download.revision, adapter_digest(download.folder))
        await load([files])
        state = states().get(files.digest)
        if state and state.phase == "failed":
            raise LoadError(f"its adapter '{key}' is refused. {state.note}")
