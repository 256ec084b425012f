"""Sends files to a server as a form, with a progress bar."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

from tqdm import tqdm
from tqdm.utils import CallbackIOWrapper

from app.cli.connection import Connection
from app.errors import LoadError
from app.sources.adapter_files import CONFIG, WEIGHTS, adapter_tokenizer_files
from app.sources.pushed import Kind, select_files


def model_files(kind: Kind, source: Path) -> dict[str, Path]:
    """Return the files of a model that a server needs, by name. A lone file is an archive or a GGUF file."""
    source = source.expanduser()
    if source.is_file() and source.suffix not in (".json", ".safetensors", ".bin"):
        return {source.name: source}
    folder = source.parent if source.is_file() else source  # naming a file in it also selects the folder
    if not folder.is_dir():
        raise LoadError(f"There is no folder {folder}.")
    paths = {PurePosixPath(p.relative_to(folder).as_posix()): p for p in folder.rglob("*") if p.is_file()}
    try:
        files = {str(place): paths[path] for path, place in select_files(kind, paths).items()}
    except LoadError as error:
        if len(converted := list(folder.glob("*.gguf"))) == 1:
            return {converted[0].name: converted[0]}
        raise LoadError(f"{folder}: {error.message}") from None
    if kind == "adapter" and (folder / CONFIG).is_file():
        files |= adapter_tokenizer_files(folder)  # they may be in the folder above
    if source.is_file() and source not in files.values():  # mlx-lm keeps checkpoints beside the last weights
        if kind != "adapter" or source.suffix != ".safetensors":
            raise LoadError(f"{source} is not one of the files that are served. Name its folder.")
        place = WEIGHTS[2] if source.name.endswith(WEIGHTS[2]) else WEIGHTS[0]
        files = {name: path for name, path in files.items() if name not in WEIGHTS} | {place: source}
    return files


def upload(
    server: Connection, method: str, path: str, field: str, files: Mapping[str, Path], **options: Any
) -> Any:
    """Send `files` in the form field `field`, and return the reply. `options` are those of a request."""
    with ExitStack() as stack:
        try:
            total = sum(file.stat().st_size for file in files.values())
            opened = {name: stack.enter_context(file.open("rb")) for name, file in files.items()}
        except OSError as error:
            raise LoadError(f"Cannot read {error.filename}: {error.strerror}.") from None
        bar = stack.enter_context(
            tqdm(desc="Uploading", total=total, unit="B", unit_scale=True, unit_divisor=1024, disable=None)
        )
        parts = [(field, (name, CallbackIOWrapper(bar.update, file))) for name, file in opened.items()]
        return server.request(method, path, files=parts, **options)
