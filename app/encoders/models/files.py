"""Finds an encoder checkpoint's files, and reports why they cannot be loaded. It does not import torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from app.errors import LoadError

MODEL_SUFFIXES = {".safetensors", ".bin", ".json", ".txt", ".model", ".jinja", ".py"}


@contextmanager
def load_errors(folder: Path) -> Iterator[None]:
    """Turn any exception into a LoadError, because libraries report a damaged checkpoint in many ways."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"The model in {folder} cannot be loaded: {describe_error(error)}") from error


def describe_error(error: BaseException) -> str:
    """Return the error's type and message as one short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def module_folders(folder: Path) -> list[Path]:
    """Return the folder of each sentence-transformers module, starting with the transformer's."""
    listing = folder / "modules.json"
    if not listing.exists():
        return [folder]
    paths = [Path(module["path"]) for module in json.loads(listing.read_bytes())]
    if any(path.is_absolute() or ".." in path.parts for path in paths):
        raise LoadError(f"{listing} lists a module outside its folder.")
    return [folder / path for path in paths]


def model_files(folder: Path) -> set[Path]:
    """Return every file that can change what the model computes."""
    folders = [folder, *module_folders(folder)]
    return {file for parent in folders for file in parent.glob("[!.]*") if file.suffix in MODEL_SUFFIXES}
