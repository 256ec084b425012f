"""Lists, validates and hashes the files of a LoRA adapter, without importing torch."""

import json
import zipfile
from pathlib import Path

from app.errors import LoadError, ModelIdentityMismatch
from app.messages import AdapterFiles
from app.sources.digests import fingerprint, fingerprint_by_name
from app.sources.model_config import check_not_trainer_output
from app.sources.tokenizer_files import Files, select_tokenizer_files, tokenizer_files

CONFIG = "adapter_config.json"
# The first two are PEFT's, in its order of preference. The third is mlx-lm's.
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
INTERLEAVED_ROPE = "roundhouse_interleaved_rope"  # a key in the config of an adapter converted from GGUF


def adapter_folder(folder: Path) -> Path:
    """Return the folder with an adapter's weights. PEFT saves those of a named adapter in a subfolder."""
    if (folder / CONFIG).is_file():
        return folder
    found = [path.parent for path in sorted(folder.glob(f"[!.]*/{CONFIG}"))]
    named = [path for path in found if not path.name.startswith("checkpoint-")]
    if len(named) > 1:
        listed = ", ".join(path.name for path in named[:20])
        raise LoadError(f"{folder} holds several adapters, in {listed}. Name one of those folders.")
    if not named:
        check_not_trainer_output(folder)
        raise LoadError(f"{folder} has no {CONFIG}.")
    return named[0]


def adapter_tokenizer_files(folder: Path) -> Files:
    """Return the tokenizer files that were saved with an adapter."""
    inner = adapter_folder(folder)
    above = tokenizer_files(folder) if inner != folder else tokenizer_files_above(folder)
    return select_tokenizer_files(tokenizer_files(inner), above)


def tokenizer_files_above(folder: Path) -> Files:
    """Return the tokenizer files beside an adapter's folder, if a Trainer or PEFT wrote the folder above."""
    parent = folder.resolve().parent
    card = parent / "README.md"
    is_pefts = (parent / CONFIG).is_file() or (card.is_file() and b"library_name: peft" in card.read_bytes())
    return tokenizer_files(parent) if is_pefts or (parent / "training_args.bin").is_file() else {}


def weights_file(folder: Path) -> Path:
    for name in WEIGHTS:
        if (folder / name).is_file():
            return folder / name
    raise LoadError(f"{folder} has no {' or '.join(WEIGHTS[:2])}.")


def served_files(folder: Path) -> Files:
    """Return every file that serving the adapter reads."""
    weights = weights_file(inner := adapter_folder(folder))
    return {CONFIG: inner / CONFIG, weights.name: weights} | adapter_tokenizer_files(folder)


def adapter_digest(folder: Path) -> str:
    """Return a hash of the adapter's files. It raises if one is missing or only partly copied."""
    try:
        files = served_files(folder)
        for path in files.values():
            if not _is_complete(path):
                raise LoadError(f"{path} is damaged, or not yet copied to its end.")
        return fingerprint_by_name(files)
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
