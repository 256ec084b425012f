"""Lists, validates and hashes the files of a LoRA adapter, without importing torch."""

import json
import zipfile
from pathlib import Path

from app.errors import LoadError, ModelIdentityMismatch
from app.messages import AdapterFiles
from app.sources.digests import fingerprint
from app.sources.model_config import check_not_trainer_output

CONFIG = "adapter_config.json"
# PEFT takes the first of its two that is there. The third is mlx-lm's.
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
INTERLEAVED_ROPE = "roundhouse_interleaved_rope"  # a key in the config of an adapter converted from GGUF
# The files that decide what a prompt becomes, and when an answer ends.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "generation_config.json"),
)


def tokenizer_files(folder: Path) -> list[Path]:
    return [path for name in TOKENIZER_FILES if (path := folder / name).is_file()]


def weights_file(folder: Path) -> Path:
    for name in WEIGHTS:
        if (folder / name).is_file():
            return folder / name
    raise LoadError(f"{folder} has no {' or '.join(WEIGHTS[:2])}.")


def served_files(folder: Path) -> list[Path]:
    """Return every file that serving the adapter reads."""
    return [folder / CONFIG, weights_file(folder), *tokenizer_files(folder)]


def adapter_digest(folder: Path) -> str:
    """Return a hash of the adapter's files. It raises if one is missing or only partly copied."""
    try:
        if not (folder / CONFIG).is_file():
            check_not_trainer_output(folder)
            raise LoadError(f"{folder} has no {CONFIG}.")
        files = served_files(folder)
        for path in files:
            if not _is_complete(path):
                raise LoadError(f"{path} is damaged, or not yet copied to its end.")
        return fingerprint(files, sorted(path.name for path in files))
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename}: {error.strerror}.") from error


def check_content(folder: Path, files: AdapterFiles) -> None:
    """Raise unless the folder still holds the files that the request expects."""
    if (digest := adapter_digest(folder)) != files.digest:
        raise ModelIdentityMismatch(
            f"{folder} now holds the files {digest}, not the requested {files.digest}."
        )


def adapter_fingerprint(base: str, digest: str) -> str:
    """Return the fingerprint of an adapter on a base model. The ingress and the replica both compute it."""
    return fingerprint([], base, digest)


def _is_complete(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            return _declared_size(path) == path.stat().st_size
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return False
    return path.suffix != ".bin" or zipfile.is_zipfile(path)


def _declared_size(path: Path) -> int:
    """Return the file size that a safetensors header implies.

    The library would memory-map the file, and reading a mapped file that is truncated kills the process.
    """
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, 2**27)))
    ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
    return int(8 + length + max(ends, default=0))
