"""Lists, validates and hashes the files of a LoRA adapter, without importing torch."""

import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from app.errors import LoadError, ModelIdentityMismatch
from app.messages import AdapterFiles
from app.sources import encoder_adapters
from app.sources.digests import fingerprint, fingerprint_by_name
from app.sources.encoder_adapters import (
    AdapterKind,
    is_head,
    kind_in,
    safetensors_header,
    select_encoder_files,
)
from app.sources.model_config import check_not_trainer_output
from app.sources.tokenizer_files import Files, select_tokenizer_files, tokenizer_files

CONFIG = encoder_adapters.CONFIG
# The first two are PEFT's, in its order of preference. The third is mlx-lm's.
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
INTERLEAVED_ROPE = "roundhouse_interleaved_rope"  # a key in the config of an adapter converted from GGUF
_WHOLE_MODEL = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
T = TypeVar("T")


def adapter_folder(folder: Path) -> Path:
    """Return the folder with an adapter's weights. PEFT saves those of a named adapter in a subfolder."""
    if (folder / CONFIG).is_file() or is_head(folder):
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
    if is_head(inner := adapter_folder(folder)):
        return select_head_files(_files_in(inner))
    weights, described = weights_file(inner), select_encoder_files(_files_in(inner)) if kind_in(inner) else {}
    return {CONFIG: inner / CONFIG, weights.name: weights} | adapter_tokenizer_files(folder) | described


def select_head_files(files: Mapping[str, T]) -> dict[str, T]:
    """Return the files of a SetFit model or a trained router, whose encoder is whole, a LoRA or left out."""
    prefix = f"{encoder_adapters.ROUTER_ENCODER}/" if encoder_adapters.ROUTER_MANIFEST in files else ""
    body = {name.removeprefix(prefix): file for name, file in files.items() if name.startswith(prefix)}
    weights = {
        name: file
        for name, file in body.items()
        if name in (CONFIG, *WEIGHTS) or _WHOLE_MODEL.fullmatch(name)
    }
    kept = weights | select_tokenizer_files(body, {}) | select_encoder_files(body)
    head = {name: files[name] for name in encoder_adapters.HEAD_FILES if name in files}
    return head | {prefix + name: file for name, file in kept.items()}


def read_kind(folder: Path) -> AdapterKind | None:
    """Return whether an adapter embeds, reranks or classifies. None means that it does what its base does."""
    return kind_in(adapter_folder(folder))


def estimate_bytes(folder: Path) -> int:
    """Estimate an adapter's memory as the size of its own weights."""
    try:
        files = served_files(folder).values()
        return sum(
            file.stat().st_size for file in files if file.name in (*WEIGHTS, *encoder_adapters.HEAD_FILES)
        )
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _files_in(folder: Path) -> Files:
    found = (path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in found}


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
    """Return the file size that a safetensors header implies."""
    length, header = safetensors_header(path)
    ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
    return int(8 + length + max(ends, default=0))
