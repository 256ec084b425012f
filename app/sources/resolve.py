"""Resolves a config's `source`, which is a path, a hub id or a GGUF file, to a local folder."""

import os
import tempfile
from pathlib import Path

from app.errors import LoadError
from app.sources import hub
from app.sources.digests import fingerprint
from app.sources.folders import cache_folder
from app.sources.model_config import check_generator_config

_GGUF_CACHE_VERSION = 3  # increment it when the same file would be converted differently


def is_gguf(source: str) -> bool:
    return source.endswith(".gguf")


def is_local(source: str) -> bool:
    """Return whether `source` is a path, existing or not, rather than `org/repo` or `org/repo:x.gguf`.

    `adapters/sql` is a valid hub id too. Next to an `adapters` folder it is taken as a path, so that a
    typing mistake cannot fetch a stranger's weights.
    """
    repo, file = _split(source)
    if is_gguf(source) and not (repo and file):
        return True
    parts = Path(repo).parts
    return source.startswith((".", "~", "/")) or len(parts) > 2 or Path(parts[0]).exists()


def local_path(source: str) -> Path:
    """Return the absolute path of a local source, or raise if it does not exist."""
    path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111  (Path.expanduser can raise)
    if is_gguf(source):
        if not path.is_file():
            raise LoadError(f"There is no file {path}. A file on the hub is written `org/repo:file.gguf`.")
    elif not path.is_dir():
        raise LoadError(f"There is no folder {path}.")
    return path


def resolve_revision(source: str, revision: str | None) -> str | None:
    """Return the commit that a hub revision currently points to, or None for a path."""
    return None if is_local(source) else hub.resolve(_split(source)[0], revision)


def is_downloaded(source: str, revision: str | None) -> bool:
    """Return whether `fetch` would have nothing to download."""
    try:
        return is_local(source) or hub.download(*_split(source), revision, cached_only=True).exists()
    except LoadError:
        return False


def fetch(source: str, revision: str | None = None) -> Path:
    """Return the folder that holds `source`. It first downloads a hub model, and converts a GGUF file."""
    path = local_path(source) if is_local(source) else hub.download(*_split(source), revision)
    return _convert_gguf(path) if is_gguf(source) else path


def check_generator(source: str, revision: str | None) -> None:
    """Refuse a model on the hub by its config, before its weights are downloaded."""
    if not is_gguf(source) and not is_downloaded(source, revision):
        check_generator_config(hub.download_config(source, revision))


def _split(source: str) -> tuple[str, str]:
    """Return the repository, and the file in it if one is named."""
    repo, _, file = source.partition(":") if is_gguf(source) else (source, "", "")
    return repo, file


def _convert_gguf(file: Path) -> Path:
    """Return a GGUF file as a transformers checkpoint or a PEFT adapter. That is cached by the content."""
    folder = cache_folder("gguf") / fingerprint([file], _GGUF_CACHE_VERSION)
    if folder.is_dir():
        return folder

    from app.sources import gguf_adapter

    convert = gguf_adapter.convert if gguf_adapter.is_adapter(file) else _convert_model
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder.parent) as scratch:
        staging = Path(scratch) / "model"
        try:
            convert(file, staging)
            staging.rename(folder)
        except Exception as error:  # a damaged file fails in many ways
            if not folder.is_dir():  # or another replica got there first
                raise LoadError(f"Cannot unpack {file}: {str(error).rstrip('.')}.") from error
    return folder


def _convert_model(file: Path, folder: Path) -> None:
    from app.sources.gguf_file import convert  # it imports torch

    convert(file, folder)
