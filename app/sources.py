"""Where a model's files are, and the fingerprint of what is in them."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
import platformdirs

from app.errors import LoadError

# Enough to load any model that we serve, and none of the ONNX, TensorFlow or training copies beside it.
_WANTED = ["*.safetensors", "*.json", "*.jinja", "*.txt", "*.model", "*.py"]
_UNWANTED = ["onnx/*", "openvino/*", "original/*", "checkpoint-*", "consolidated*"]


def cache_folder(purpose: str) -> Path:
    """A folder for files that are slow to make and safe to delete."""
    folder = Path(os.environ.get("ROUNDHOUSE_CACHE") or platformdirs.user_cache_dir("roundhouse")) / purpose
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def is_local(source: str) -> bool:
    """Whether `source` means a folder, be it there or not.

    `adapters/sql` is a valid hub id too. Next to an `adapters` folder it is taken as a path, so that a
    typing mistake cannot fetch a stranger's weights.
    """
    parts = Path(source).parts
    return source.startswith((".", "~", "/")) or len(parts) > 2 or Path(parts[0]).exists()


def local_folder(source: str) -> Path:
    folder = Path(source).expanduser().absolute()
    if not folder.is_dir():
        raise LoadError(f"There is no folder {folder}.")
    return folder


def resolve_revision(source: str, revision: str | None) -> str | None:
    """The commit that a hub source stands for right now; None for a folder."""
    if is_local(source):
        return None
    with _hub_errors(source):
        return huggingface_hub.resolve_revision(source, revision=revision).resolved


def fetch(source: str, revision: str | None = None) -> Path:
    """The folder that holds `source`, downloaded first if it is a hub id."""
    if is_local(source):
        return local_folder(source)
    with _hub_errors(source):
        return Path(
            huggingface_hub.snapshot_download(
                source, revision=revision, allow_patterns=_WANTED, ignore_patterns=_UNWANTED
            )
        )


@contextmanager
def _hub_errors(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())
        raise LoadError(
            f"'{source}' is not a folder here, and the model hub did not give it: {cause}"
        ) from error


def fingerprint(files: Iterable[Path], *settings: object) -> str:
    """A hash of the files' content, wherever they lie, and of any settings that change what they compute."""
    digest = hashlib.sha256(repr(settings).encode())
    for path in sorted(files):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]
