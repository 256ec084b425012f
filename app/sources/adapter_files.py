"""What can be known of an adapter's folder without torch: whether it is whole, and a hash of its content."""

import json
import zipfile
from pathlib import Path

from app.errors import LoadError, ModelIdentityMismatch
from app.messages import AdapterFiles
from app.sources.digests import fingerprint

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # PEFT takes the first that is there
# The files that decide what a prompt becomes, and when an answer ends.
TEXT_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "generation_config.json"),
)


def text_files(folder: Path) -> list[Path]:
    return [path for name in TEXT_FILES if (path := folder / name).is_file()]


def weights_file(folder: Path) -> Path:
    for name in WEIGHTS:
        if (folder / name).is_file():
            return folder / name
    raise LoadError(f"{folder} has no {' or '.join(WEIGHTS)}.")


def served_files(folder: Path) -> list[Path]:
    return [folder / CONFIG, weights_file(folder), *text_files(folder)]


def adapter_digest(folder: Path) -> str:
    """A folder that is half copied is refused."""
    try:
        if not (folder / CONFIG).is_file():
            raise LoadError(f"{folder} has no {CONFIG}.")
        files = served_files(folder)
        for path in files:
            if not _is_whole(path):
                raise LoadError(f"{path} is damaged, or not yet copied to its end.")
        return fingerprint(files, sorted(path.name for path in files))
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename}: {error.strerror}.") from error


def check_content(folder: Path, files: AdapterFiles) -> None:
    if (digest := adapter_digest(folder)) != files.digest:
        raise ModelIdentityMismatch(
            f"{folder} now holds the files {digest}, not the requested {files.digest}."
        )


def adapter_fingerprint(base: str, digest: str) -> str:
    """What the ingress and a replica each work out for themselves, and then compare."""
    return fingerprint([], base, digest)


def _is_whole(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            return _declared_size(path) == path.stat().st_size
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return False
    return path.suffix != ".bin" or zipfile.is_zipfile(path)


def _declared_size(path: Path) -> int:
    """safetensors would map the file, and a mapped file that is cut short kills the process that reads it."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, 2**27)))
    ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
    return int(8 + length + max(ends, default=0))
