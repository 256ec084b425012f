"""Turns an upload, which is some files, an archive or a GGUF adapter, into the folder of a version."""

import json
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from app.errors import LoadError, RequestTooLarge
from app.sources.adapter_files import adapter_digest
from app.sources.pushed import Kind, select_files

MAX_MEMBERS = 10_000
_ARCHIVE_ERRORS = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, NotImplementedError, RuntimeError),  # zipfile's, for a cut, exotic or encrypted file
)
# sentence-transformers imports whatever `modules.json` and a dense layer's config name.
_ENCODER_MODULES = {"Transformer", "Pooling", "Dense", "LayerNorm", "Normalize"}


@dataclass(frozen=True)
class _Member:
    """One file of an upload."""

    name: str  # as the client gave it
    size: int
    open: Callable[[], Any]


def unpack(kind: Kind, parts: list[tuple[str, Path]], folder: Path, max_bytes: float) -> None:
    """Write the files that serving needs to a new `folder`. `parts` has each file's name and path."""
    with ExitStack() as stack:
        try:
            if kind == "adapter" and len(parts) == 1 and _is_gguf(parts[0][1]):
                _convert_gguf(parts[0][1], folder)
            else:
                _copy(kind, _members(parts, stack), folder, max_bytes)
        except _ARCHIVE_ERRORS as error:
            raise LoadError(f"The archive cannot be read: {str(error).rstrip('.')}.") from error
    if kind == "adapter":
        adapter_digest(folder)  # this raises if a file is missing or cut short
    else:
        _check_names_no_code(folder)


def _members(parts: list[tuple[str, Path]], stack: ExitStack) -> Iterator[_Member]:
    """Yield the regular files of a lone archive, or else the parts. Links and devices are left out."""
    path = parts[0][1]
    if len(parts) == 1 and tarfile.is_tarfile(path):
        tar = stack.enter_context(tarfile.open(path))  # noqa: SIM115
        for entry in tar:
            yield _Member(entry.name if entry.isfile() else "", entry.size, partial(tar.extractfile, entry))
    elif len(parts) == 1 and zipfile.is_zipfile(path):
        archive = stack.enter_context(zipfile.ZipFile(path))
        for info in archive.infolist():
            yield _Member("" if info.is_dir() else info.filename, info.file_size, partial(archive.open, info))
    else:
        for name, path in parts:
            yield _Member(name, path.stat().st_size, partial(path.open, "rb"))


def _copy(kind: Kind, members: Iterator[_Member], folder: Path, max_bytes: float) -> None:
    by_path, size = {}, 0
    for count, member in enumerate(members, 1):
        size += member.size
        if count > MAX_MEMBERS or size > max_bytes:
            limits = f"{MAX_MEMBERS:,} files or {max_bytes / 2**20:g} MiB (`max_upload_mib`)"
            raise RequestTooLarge(f"Unpacked, the upload is over the limit of {limits}.")
        if member.name:
            by_path[_relative_path(member.name)] = member
    for path, place in select_files(kind, by_path).items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        source: IO[bytes]
        with by_path[path].open() as source, (folder / place).open("wb") as target:
            shutil.copyfileobj(source, target)


def _relative_path(name: str) -> PurePosixPath:
    path = PurePosixPath(name.replace("\\", "/").lstrip("/"))
    if ".." in path.parts or not name.isprintable():
        raise LoadError(f"The name {name[:200]!a} is no path inside the upload.")
    return path


def _is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _convert_gguf(path: Path, folder: Path) -> None:
    from app.sources import gguf_adapter

    if not gguf_adapter.is_adapter(path):
        raise LoadError("The GGUF file is a whole model, and no LoRA adapter.")
    try:
        gguf_adapter.convert(path, folder)
    except Exception as error:  # a damaged file fails in many ways
        raise LoadError(f"Cannot unpack the GGUF file: {str(error).rstrip('.')}.") from error


def _check_names_no_code(folder: Path) -> None:
    """Raise if a router's files would have sentence-transformers import other code, or read other folders."""
    for listing in folder.rglob("modules.json"):
        try:
            for module in json.loads(listing.read_bytes()):
                package, *_, name = module["type"].split(".")
                own = (listing.parent / module["path"]).resolve()
                activation = "torch.nn."
                if name == "Dense":
                    activation = json.loads((own / "config.json").read_bytes())["activation_function"]
                is_known = package == "sentence_transformers" and name in _ENCODER_MODULES
                if not (
                    is_known and activation.startswith("torch.nn.") and own.is_relative_to(folder.resolve())
                ):
                    raise LoadError(f"A pushed router runs no code of its own, and {listing} names {module}.")
        except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
            raise LoadError(f"{listing}, or a module that it lists, is damaged.") from error
