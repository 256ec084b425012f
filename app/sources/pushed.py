"""The files of a pushed version: which of a folder's files it has, and how a node comes by them."""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Literal

from app.errors import LoadError
from app.sources.adapter_files import CONFIG, WEIGHTS, select_head_files
from app.sources.caches import cache_entry, delete_entry
from app.sources.digests import fingerprint, fingerprint_by_name
from app.sources.encoder_adapters import HEAD_MARKERS, SETFIT_HEAD, select_encoder_files
from app.sources.folders import cache_folder, staged
from app.sources.tokenizer_files import select_tokenizer_files

Kind = Literal["adapter", "router"]

# The file that marks a model's folder. A router is one of `train-router`'s, or a transformers classifier.
_MARKERS = {"adapter": [CONFIG, *HEAD_MARKERS], "router": ["router.json", "config.json"]}
_ROUTER_SUFFIXES = {".json", ".safetensors", ".txt", ".model", ".codes", ".jinja"}
_NOT_OF_A_ROUTER = {CONFIG, "trainer_state.json"}

# The function that downloads a version, given its digest, into an empty folder. A replica sets it.
download: Callable[[str, Path], None] | None = None


def select_files(kind: Kind, paths: Collection[PurePosixPath]) -> dict[PurePosixPath, PurePosixPath]:
    """Return the paths that serving needs, each with its place in the model's folder.

    That folder may be at any depth. Code, optimizer states and checkpoints are left out.
    """
    visible = [path for path in paths if not any(part.startswith((".", "__MACOSX")) for part in path.parts)]
    root = _model_folder(kind, visible)
    inside, above = (
        {str(path.relative_to(folder)): path for path in visible if path.is_relative_to(folder)}
        for folder in (root, root.parent)
    )
    if any(name in inside for name in HEAD_MARKERS) and kind == "adapter":
        kept = select_head_files(inside)
    elif kind == "adapter":
        weights = [name for name in WEIGHTS if name in inside][:1]
        kept = {name: inside[name] for name in (CONFIG, *weights)} | select_tokenizer_files(inside, above)
        kept |= select_encoder_files(inside)  # the server drops these again if it is an LLM's
    elif f"encoder/{CONFIG}" in inside:
        raise LoadError(
            "This router's encoder is a LoRA. Push it as an adapter, and make that a router's `classifier`."
        )
    else:
        kept = {name: path for name, path in inside.items() if _is_router_file(PurePosixPath(name))}
    return {path: PurePosixPath(name) for name, path in kept.items()}


def _model_folder(kind: Kind, paths: list[PurePosixPath]) -> PurePosixPath:
    folders = {path.parent for path in paths if path.name in _MARKERS[kind]}
    if not folders:
        named = _MARKERS[kind][: 1 if kind == "adapter" else 2]
        raise LoadError(f"There is no {' or '.join(named)}, so this is no {kind}.")
    depth = min(len(folder.parts) for folder in folders)
    first, *others = sorted(folder for folder in folders if len(folder.parts) == depth)
    if others:
        listed = ", ".join(map(str, [first, *others][:20]))
        raise LoadError(f"There are several {kind}s, in {listed}. Push one of those folders.")
    return first


def _is_router_file(path: PurePosixPath) -> bool:
    if path.name in _NOT_OF_A_ROUTER or any(part.startswith("checkpoint-") for part in path.parts):
        return False
    return path.suffix in _ROUTER_SUFFIXES or path.match("pytorch_model*.bin") or path.name == SETFIT_HEAD


def list_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def folder_digest(folder: Path) -> str:
    """Return a hash of every file in a version's folder. For an adapter, it equals `adapter_digest`."""
    return fingerprint_by_name({path.relative_to(folder).as_posix(): path for path in list_files(folder)})


def fetch_pushed(source: str) -> Path:
    """Return a version's folder in `state_dir`, or a cached copy on a node that does not share that disk."""
    stored = Path(source)
    with suppress(OSError):
        if stored.is_dir():
            return stored
    if download is None:
        raise LoadError(f"There is no folder {stored}.")
    try:
        copy = cache_entry("pushed", f"{_server_id(str(stored.parent))}-{stored.name}")
        if not copy.is_dir():
            with staged(copy) as staging:
                staging.mkdir(mode=0o700)
                download(stored.name, staging)
                if folder_digest(staging) != stored.name:
                    raise LoadError(f"The files in the registry's {stored} are not those that were pushed.")
    except OSError as error:
        raise LoadError(f"Cannot copy {stored} to this node's cache: {error.strerror}.") from error
    return copy


def delete_pruned_copies(stored: Callable[[], tuple[str, set[str]]]) -> None:
    """Delete this node's copies of versions that are gone. `stored` calls `VersionStore.stored`."""
    if copies := list(cache_folder("pushed").glob("*-*")):
        folder, digests = stored()
        for copy in copies:
            server, _, digest = copy.name.partition("-")
            if server == _server_id(folder) and digest not in digests:
                delete_entry(copy)


def _server_id(versions_folder: str) -> str:
    """Tell apart the copies of servers that share a node."""
    return fingerprint([], versions_folder)
