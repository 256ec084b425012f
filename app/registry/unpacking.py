"""Turns an upload, which is some files, an archive or a GGUF adapter, into the folder of a version."""

import json
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from safetensors import SafetensorError, safe_open

from app.errors import LoadError
from app.registry.archives import ARCHIVE_ERRORS, Member, open_members, verify_zip
from app.sources.adapter_files import adapter_digest, served_files
from app.sources.pushed import Kind, list_files, select_files

# sentence-transformers imports whatever `modules.json` and a dense layer's config name.
_ENCODER_MODULES = {"Transformer", "Pooling", "Dense", "LayerNorm", "Normalize"}


def unpack(
    kind: Kind,
    parts: list[tuple[str, Path]],
    folder: Path,
    max_bytes: float,
    check_room: Callable[[int], None],
) -> None:
    """Write the files that serving needs to a new `folder`. `parts` has each file's name and path."""
    first = parts[0][1]
    if kind == "adapter" and len(parts) == 1 and _is_gguf(first):
        check_room(first.stat().st_size)
        _convert_gguf(first, folder)
    else:
        with open_members(parts, max_bytes) as members:
            _copy(kind, members, folder, check_room)
    for path in list_files(folder):
        _check_weights(path)
    if kind == "adapter":
        adapter_digest(folder)  # this raises if a file is missing or cut short
        for unused in set(list_files(folder)) - set(served_files(folder).values()):
            unused.unlink()
    else:
        _check_names_no_code(folder)


def _copy(kind: Kind, members: list[Member], folder: Path, check_room: Callable[[int], None]) -> None:
    by_path = {_relative_path(member.name): member for member in members}
    selected = select_files(kind, by_path)
    check_room(sum(by_path[path].size for path in selected))
    for path, place in selected.items():
        if (open_member := by_path[path].open) is None:
            raise LoadError(f"{str(path)[:200]!a} is a link in the archive. Pack the file that it leads to.")
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        with open_member() as source, (folder / place).open("wb") as target:
            shutil.copyfileobj(source, target)


def _check_weights(path: Path) -> None:
    """Raise if a file of weights is cut short or inconsistent. torch does not check a file's checksums."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy"):
                pass
        elif path.suffix == ".bin" and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(info.CRC for info in archive.infolist()):  # `torch.save` can leave them out
                    verify_zip(archive)
    except (SafetensorError, *ARCHIVE_ERRORS) as error:
        raise LoadError(f"{path} is damaged, or cut short: {str(error).rstrip('.')}.") from error


def _relative_path(name: str) -> PurePosixPath:
    path = PurePosixPath(name.encode(errors="replace").decode().replace("\\", "/").lstrip("/"))
    if ".." in path.parts or "\0" in name:
        raise LoadError(f"The name {name[:200]!a} is no path inside the upload.")
    return path


def _is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _convert_gguf(path: Path, folder: Path) -> None:
    from app.sources.gguf import adapter as gguf_adapter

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
