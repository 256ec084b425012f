"""What loading any encoder involves: finding its files, and refusing a checkpoint that is not all there."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from app.errors import LoadError

Model = TypeVar("Model", bound=torch.nn.Module)

MODEL_SUFFIXES = {".safetensors", ".bin", ".json", ".txt", ".model", ".jinja", ".py"}


class LoadedModule(torch.nn.Module):
    def detach_from_files(self) -> None:
        """Weights load as maps of their files, and would change under a replica if those were overwritten."""
        for weight in self.parameters():
            if weight.is_cpu:  # on another device it is a copy already
                weight.data = weight.data.clone()


@contextmanager
def loading(folder: Path) -> Iterator[None]:
    """Libraries report a damaged checkpoint with all manner of exceptions."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"The model in {folder} cannot be loaded: {describe(error)}") from error


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def load_with(
    kind: Callable[..., Model],
    folder: Path,
    device: torch.device,
    dtype: torch.dtype,
    trust_remote_code: bool,
) -> Model:
    """`kind` is one of the model classes of sentence-transformers."""
    return kind(
        str(folder),
        device=str(device),
        local_files_only=True,
        trust_remote_code=trust_remote_code,
        model_kwargs={"dtype": dtype},
    ).to(dtype)  # for the modules after the transformer


def module_folders(folder: Path) -> list[Path]:
    """The folder of each sentence-transformers module, the transformer's first."""
    listing = folder / "modules.json"
    if not listing.exists():
        return [folder]
    return [folder / module["path"] for module in json.loads(listing.read_bytes())]


def model_files(folder: Path) -> set[Path]:
    """Every file that can change what the model computes."""
    places = [folder, *module_folders(folder)]
    return {file for place in places for file in place.glob("[!.]*") if file.suffix in MODEL_SUFFIXES}


def refuse_missing_weights(folder: Path, missing: Iterable[str]) -> None:
    """transformers fills them with random numbers and carries on."""
    if names := sorted(missing):
        raise LoadError(f"The checkpoint in {folder} lacks {len(names)} weights, such as {names[0]}.")


def missing_weights(model: PreTrainedModel, folder: Path) -> set[str]:
    """sentence-transformers keeps the report to itself. Loading again is cheap, as it only maps the files."""
    architecture: Any = type(model)
    _, report = architecture.from_pretrained(
        module_folders(folder)[0], config=model.config, output_loading_info=True
    )
    return set(report["missing_keys"])


def refuse_empty_tokenizer(tokenizer: PreTrainedTokenizerBase) -> None:
    """Without its files, transformers makes a tokenizer to which every word is unknown."""
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LoadError(f"The checkpoint in {tokenizer.name_or_path} has no tokenizer files.")


def refuse_wrong_tokenizer(tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> None:
    refuse_empty_tokenizer(tokenizer)
    if len(tokenizer) > model.config.vocab_size:
        raise LoadError(
            f"The tokenizer in {model.name_or_path} has {len(tokenizer)} tokens, "
            f"and the model only {model.config.vocab_size}."
        )


def first_position(model: PreTrainedModel) -> int:
    """RoBERTa and its kin number tokens from just above the padding id."""
    padding_id: int | None = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    return 0 if padding_id is None else padding_id + 1


def position_limit(model: PreTrainedModel) -> int | None:
    """The most tokens that the model has positions for; None if they are relative."""
    positions: int = getattr(model.config, "max_position_embeddings", -1)
    return positions - first_position(model) if positions > 0 else None
