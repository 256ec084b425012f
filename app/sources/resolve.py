"""Resolves a config's `source`, which is a path, a hub id or a GGUF file, to a local folder."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from app.errors import LoadError
from app.messages import AdapterFiles
from app.sources import hub
from app.sources.caches import cache_entry, hold
from app.sources.digests import fingerprint
from app.sources.folders import publish, scratch_path
from app.sources.mmproj_files import find_mmproj
from app.sources.pushed import fetch_pushed

_GGUF_CACHE_VERSION = 7  # increment it when the same file would be converted differently
_GGUF_PART = re.compile(r"(.*)-\d{5}-of-(00(?!000)\d{3})\.gguf")


def is_gguf(source: str) -> bool:
    return source.endswith(".gguf")


def is_hub_file(source: str) -> bool:
    """Return whether `source` is one file of a repository, as in `org/repo:x.gguf` or `org/repo:x.f32`."""
    return _is_file(source) and not is_local(source)


def is_local(source: str) -> bool:
    """Return whether `source` is a path, existing or not, rather than `org/repo` or `org/repo:x.gguf`.

    `adapters/sql` is a valid hub id too. Next to an `adapters` folder it is taken as a path, so that a
    typing mistake cannot fetch a stranger's weights.
    """
    repo, file = _split(source)
    if _is_file(source) and not (repo and file):
        return True
    parts = Path(repo).parts
    return source.startswith((".", "~", "/")) or len(parts) > 2 or os.path.exists(parts[0])  # noqa: PTH110


def local_path(source: str) -> Path:
    """Return the absolute path of a local source, or raise if it does not exist."""
    path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111  (Path.expanduser can raise)
    if is_gguf(source):
        if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises if a name is too long)
            raise LoadError(f"There is no file {path}. A file on the hub is written `org/repo:file.gguf`.")
    elif not os.path.isdir(path):  # noqa: PTH112
        raise LoadError(f"There is no folder {path}.")
    return path


def resolve_revision(source: str, revision: str | None) -> str | None:
    """Return the commit that a hub revision currently points to, or None for a path."""
    return None if is_local(source) else hub.resolve(_split(source)[0], revision)


def is_downloaded(source: str, revision: str | None) -> bool:
    """Return whether `fetch` would have nothing to download."""
    try:
        return is_local(source) or all(path.exists() for path in _paths(source, revision, cached_only=True))
    except LoadError:
        return False


def find_on_node(source: str, revision: str | None) -> Path | None:
    """Return the folder that `fetch` would, or None if it would first have to download or convert."""
    try:
        paths = _paths(source, revision, cached_only=True)
    except LoadError:
        return None
    return next(filter(Path.is_dir, _converted_folders(paths) if is_gguf(source) else paths), None)


def fetch(source: str, revision: str | None = None) -> Path:
    """Return the folder that holds `source`. It first downloads a hub model, and converts a GGUF file."""
    paths = _paths(source, revision)
    if not is_gguf(source):
        return paths[0]
    if not is_local(source):
        _download_mmproj(*_split(source), revision)
    folder = _convert_gguf(paths)
    return hold(folder) if (folder / "config.json").is_file() else folder  # an adapter is read only once


def fetch_file(source: str, revision: str | None = None) -> Path:
    """Return the path of a single file, unconverted. It first downloads one that is on the hub."""
    if is_hub_file(source):
        return hub.download(*_split(source), revision)
    if not os.path.isfile(path := Path(source).expanduser().absolute()):  # noqa: PTH113
        raise LoadError(f"There is no file {path}. One on the hub is written `org/repo:x.gguf` or `:x.f32`.")
    return path


def fetch_adapter(files: AdapterFiles) -> Path:
    """Return a folder on this node that holds an adapter."""
    return fetch_pushed(files.source) if files.is_pushed else fetch(files.source, files.revision)


def fetch_config(source: str, revision: str | None) -> Path | None:
    """Download only a hub model's `config.json`, and return its folder. None if there is no more to fetch."""
    if is_gguf(source) or is_downloaded(source, revision):
        return None
    path = hub.download_config(source, revision)
    return path.parent if path.is_file() else None


def open_file(source: str, revision: str | None, name: str = "", cached_only: bool = False) -> BinaryIO:
    """Open a source that is a file, or else its file `name`. Nothing is downloaded but what is read."""
    if is_local(source):
        return (local_path(source) / name).open("rb")
    repo, file = _split(source)
    return hub.open_file(repo, file or name, revision, cached_only)


def gguf_parts(source: str) -> list[str]:
    """Return the sources of all parts of a split GGUF file, or else `source` alone."""
    if found := _GGUF_PART.fullmatch(source):
        return [f"{found[1]}-{part:05}-of-{found[2]}.gguf" for part in range(1, int(found[2]) + 1)]
    return [source]


def _is_file(source: str) -> bool:
    return is_gguf(source) or (":" in source and source.endswith(".f32"))


def _split(source: str) -> tuple[str, str]:
    """Return the repository, and the file in it if one is named."""
    repo, _, file = source.partition(":") if _is_file(source) else (source, "", "")
    return repo, file


def _paths(source: str, revision: str | None, cached_only: bool = False) -> list[Path]:
    """Return a source's folder, or its GGUF file and that file's other parts."""
    parts = gguf_parts(source)
    if is_local(source):
        return list(map(local_path, parts))
    return [hub.download(*_split(part), revision, cached_only) for part in parts]


def _download_mmproj(repo: str, file: str, revision: str | None) -> None:
    """Download a GGUF model's `mmproj` file, which then lies beside it in the hub's cache."""
    model = PurePosixPath(file)
    beside = [
        path.name
        for path in map(PurePosixPath, hub.list_files(repo, revision))
        if path.parent == model.parent
    ]
    if name := find_mmproj(model.name, beside):
        hub.download(repo, str(model.with_name(name)), revision)


def _mmproj_beside(model: Path) -> list[Path]:
    name = find_mmproj(model.name, (path.name for path in model.parent.glob("*.gguf") if path.is_file()))
    return [model.with_name(name)] if name else []


def _converted_folders(files: list[Path]) -> tuple[Path, Path]:
    """Return where a GGUF file's conversion is cached: if it stands alone, and if it links to the files.

    The first depends only on their content, and the second on their location too.
    """
    files = files + _mmproj_beside(files[0])
    standalone = cache_entry("gguf", fingerprint(files, _GGUF_CACHE_VERSION))
    locations = (str(file.resolve()) for file in files)
    return standalone, cache_entry("gguf", fingerprint([], standalone.name, *locations))


def _convert_gguf(files: list[Path]) -> Path:
    """Return a GGUF model or adapter as a folder. A quantised model's folder links to its files."""
    standalone, linked = _converted_folders(files)
    if folder := next(filter(Path.is_dir, [standalone, linked]), None):
        return folder

    with scratch_path(standalone.parent) as staging:
        try:
            _write_folder(files, staging)
        except Exception as error:  # a damaged file fails in many ways
            raise LoadError(f"Cannot unpack {files[0]}: {str(error).rstrip('.')}.") from error
        folder = linked if any(staging.rglob("*.gguf")) else standalone
        publish(staging, folder)
    return folder


def _write_folder(files: list[Path], folder: Path) -> None:
    from app.sources.gguf import adapter as gguf_adapter

    if gguf_adapter.is_adapter(files[0]):
        gguf_adapter.convert(files[0], folder)
    else:
        from app.sources.gguf import model as gguf_model  # it imports torch

        gguf_model.convert(files, folder, *_mmproj_beside(files[0]))
