"""Tells what an encoder's adapter does, and which files it has beyond an LLM's. It needs no torch."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar

T = TypeVar("T")
AdapterKind = Literal["embedder", "reranker", "classifier"]

CONFIG = "adapter_config.json"
ROUTER_MANIFEST, ROUTER_HEAD, ROUTER_ENCODER = "router.json", "head.safetensors", "encoder"
SETFIT_HEAD, SETFIT_CONFIG = "model_head.pkl", "config_setfit.json"
HEAD_MARKERS = (ROUTER_MANIFEST, SETFIT_HEAD)
HEAD_FILES = (*HEAD_MARKERS, ROUTER_HEAD, SETFIT_CONFIG)
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_SETTINGS = ("config.json", "modules.json", "config_sentence_transformers.json", "sentence_*_config.json")
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
_LAST_LAYERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


def is_head(folder: Path) -> bool:
    """Return whether a folder has a head from SetFit or from `train-router`."""
    return any((folder / name).is_file() for name in HEAD_MARKERS)


def encoder_folder(folder: Path) -> Path:
    """Return the folder of a trained router's encoder, or `folder` itself if it is not a trained router."""
    return folder / ROUTER_ENCODER if (folder / ROUTER_MANIFEST).is_file() else folder


def has_weights(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _WEIGHTS)


def is_only_adapter(folder: Path) -> bool:
    """Return whether a folder has a PEFT adapter, and no model for it."""
    return (folder / CONFIG).is_file() and not has_weights(folder)


def select_encoder_files(files: Mapping[str, T]) -> dict[str, T]:
    """Return the files that describe an encoder's labels, prompts and pooling, from those in a folder."""

    def is_needed(path: PurePosixPath) -> bool:
        if len(path.parts) == 1:
            return any(map(path.match, _SETTINGS))
        return len(path.parts) == 2 and path.parent.match("[0-9]_*") and path.name in _MODULE_FILES

    return {name: file for name, file in files.items() if is_needed(PurePosixPath(name))}


def kind_in(folder: Path) -> AdapterKind | None:
    """Return what an adapter does, or None if that is whatever its base model does."""
    if is_head(folder):
        return "classifier"
    task_type = _read(folder / CONFIG).get("task_type")
    is_cross_encoder = _read(folder / "config_sentence_transformers.json").get("model_type") == "CrossEncoder"
    if count := _num_labels(folder / "adapter_model.safetensors"):
        return "reranker" if count == 1 else "classifier"
    if is_cross_encoder or task_type == "SEQ_CLS":
        return "reranker" if is_cross_encoder else "classifier"
    return "embedder" if task_type == "FEATURE_EXTRACTION" or (folder / "modules.json").is_file() else None


def _num_labels(path: Path) -> int | None:
    with suppress(AttributeError, LookupError, OSError, TypeError, ValueError):
        for name, tensor in safetensors_header(path)[1].items():
            if name.removeprefix("base_model.model.") in _LAST_LAYERS:
                return int(tensor["shape"][0])
    return None


def safetensors_header(path: Path) -> tuple[int, dict[str, Any]]:
    """Return the length of a file's header, and its content.

    The library would memory-map the file, and reading a mapped file that is truncated kills the process.
    """
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return length, json.loads(file.read(min(length, 2**27)))


def _read(path: Path) -> dict[str, Any]:
    with suppress(
        OSError, RecursionError, TypeError, ValueError
    ):  # the loader will say what is wrong with it
        return dict(json.loads(path.read_bytes()))
    return {}
