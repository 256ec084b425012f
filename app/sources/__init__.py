"""Where a model's files are, and the fingerprint of what is in them."""

import os
import tempfile
from pathlib import Path

from app.errors import LoadError
from app.sources import hub
from app.sources.digests import fingerprint as fingerprint
from app.sources.folders import cache_folder as cache_folder

_GGUF_LAYOUT = 2  # raise it when the same file would be unpacked differently


def is_gguf(source: str) -> bool:
    return source.endswith(".gguf")


def is_local(source: str) -> bool:
    """Whether `source` means a path, be it there or not. The hub's are `org/repo` and `org/repo:x.gguf`.

    `adapters/sql` is a valid hub id too. Next to an `adapters` folder it is taken as a path, so that a
    typing mistake cannot fetch a stranger's weights.
    """
    repo, file = _split(source)
    if is_gguf(source) and not (repo and file):
        return True
    parts = Path(repo).parts
    return source.startswith((".", "~", "/")) or len(parts) > 2 or Path(parts[0]).exists()


def local_path(source: str) -> Path:
    path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111  (it never raises)
    if is_gguf(source):
        if not path.is_file():
            raise LoadError(f"There is no file {path}. A file on the hub is written `org/repo:file.gguf`.")
    elif not path.is_dir():
        raise LoadError(f"There is no folder {path}.")
    return path


def resolve_revision(source: str, revision: str | None) -> str | None:
    """The commit that a hub source stands for right now; None for a path."""
    return None if is_local(source) else hub.resolve(_split(source)[0], revision)


def is_at_hand(source: str, revision: str | None) -> bool:
    """Whether `fetch` would have nothing to download."""
    try:
        return is_local(source) or hub.download(*_split(source), revision, cached_only=True).exists()
    except LoadError:
        return False


def fetch(source: str, revision: str | None = None) -> Path:
    """The folder that holds `source`: downloaded first if it is on the hub, and unpacked if it is GGUF."""
    path = local_path(source) if is_local(source) else hub.download(*_split(source), revision)
    return _unpacked(path) if is_gguf(source) else path


def _split(source: str) -> tuple[str, str]:
    """The repository, and the file in it if one is named."""
    repo, _, file = source.partition(":") if is_gguf(source) else (source, "", "")
    return repo, file


def _unpacked(file: Path) -> Path:
    """A GGUF file as a folder in the cache, made once for its content. It appears whole or not at all."""
    folder = cache_folder("gguf") / fingerprint([file], _GGUF_LAYOUT)
    if folder.is_dir():
        return folder

    from app.sources.gguf_file import unpack  # it imports torch

    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder.parent) as scratch:
        draft = Path(scratch) / "model"
        try:
            unpack(file, draft)
            draft.rename(folder)
        except Exception as error:  # a damaged file fails in many ways
            if not folder.is_dir():  # or another replica got there first
                raise LoadError(f"Cannot unpack {file}: {str(error).rstrip('.')}.") from error
    return folder
