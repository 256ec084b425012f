"""Loads an encoder's adapter, which is a LoRA, a head or both, and a `source` that may be such a folder."""

import copy
from dataclasses import replace
from pathlib import Path

import torch

from app.config import EmbedderConfig, EncoderConfig
from app.encoders.native.building import TaskBuilder
from app.encoders.native.lora import EncoderLoRA, load_lora
from app.encoders.native.model import FineTune, NativeModel
from app.encoders.native.saved_modules import SavedModules, read_json
from app.encoders.tasks import Task
from app.errors import LoadError
from app.kernels.memory import weight_nbytes
from app.lora.cache import LoadResult
from app.lora.reading import BaseCheck
from app.messages import AdapterFiles
from app.models.interface import LoadOptions
from app.sources import fingerprint
from app.sources.adapter_files import (
    CONFIG,
    adapter_digest,
    adapter_folder,
    adapter_tokenizer_files,
    read_kind,
)
from app.sources.encoder_adapters import (
    HEAD_FILES,
    ROUTER_MANIFEST,
    SETFIT_HEAD,
    encoder_folder,
    has_weights,
    is_head,
    is_only_adapter,
)
from app.sources.tokenizer_files import TOKENIZER_CONFIG, VOCABULARY_FILES, tokenizer_files

_LABEL_KEYS = ("id2label", "problem_type", "pad_token_id", "classifier_pooling")
_ACTIVATION_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")
_TOKENIZER_BYTES_PER_CHARACTER = 16  # in memory, for each character of its JSON


def load_source(config: EncoderConfig, folder: Path, threads: int) -> tuple[Task, NativeModel]:
    """Load a model's `source` on our kernels, or raise `NotNativeError`."""
    body = encoder_folder(folder)
    model = NativeModel.of_source(config, body, threads)
    tuned, kind = model.base, config.role
    if is_only_adapter(body):
        tuned = _apply(model, body, load_lora(model, body))[0]
        if (
            kind == "embedder" and tuned.saved is model.base.saved
        ):  # as sentence-transformers loads such a folder
            tuned = replace(tuned, saved=SavedModules(model.base.saved.folder))
        if (own := read_kind(folder)) and (own == "embedder") != (kind == "embedder"):
            raise LoadError(
                f"The adapter in {folder} is of kind '{own}', so it cannot be the source of a {kind}."
            )
    settings = [getattr(config, key, None) for key in ("max_length", "pooling", "buckets")]
    own_files = adapter_digest(folder) if is_head(folder) or is_only_adapter(body) else None
    tuned = replace(tuned, fingerprint=fingerprint([], model.base.fingerprint, own_files, *settings))
    if isinstance(config, EmbedderConfig):
        return TaskBuilder(model, tuned).embedding(config.pooling), model
    return _build(model, tuned, folder, kind), model


def load_adapter(
    model: NativeModel, folder: Path, own_fingerprint: str, files: AdapterFiles
) -> LoadResult[Task]:
    root = adapter_folder(folder)
    body, lora, base_name = encoder_folder(root), None, None
    if (body / CONFIG).is_file():
        lora = load_lora(model, body)
        base_name = lora.base_model_name
    elif has_weights(body):
        _check_same_body(model, body)
    else:
        base_name = read_json(root / ROUTER_MANIFEST).get("source")
    check = BaseCheck(model.identity, base_name)
    check(files)

    tuned, nbytes = _apply(model, folder if body == root else body, lora)
    kind = read_kind(folder) or model.config.role
    if lora and lora.has_prefix and model.config.role == "reranker" and not (body / "modules.json").exists():
        kind = "reranker"  # it was trained inside the base's own head, whatever its `task_type` says
    task = _build(model, replace(tuned, fingerprint=own_fingerprint), root, kind)
    heads = [*(root / name for name in HEAD_FILES), *body.glob("[0-9]_*/*")]  # with any dense layers
    nbytes += sum(file.stat().st_size for file in heads if file.is_file())
    return LoadResult(
        task, nbytes, " ".join([*(lora.warnings if lora else ()), *check.warnings]) or None, check
    )


def _build(model: NativeModel, tuned: FineTune, head_folder: Path, kind: str) -> Task:
    builder = TaskBuilder(model, tuned)
    if (head_folder / ROUTER_MANIFEST).is_file():
        return builder.trained_router(head_folder)
    if (head_folder / SETFIT_HEAD).is_file():
        return builder.setfit(head_folder)
    if kind != "embedder":
        return builder.scoring()
    return builder.embedding(
        getattr(model.config, "pooling", None) if tuned.saved is model.base.saved else None
    )


def _apply(model: NativeModel, folder: Path, lora: EncoderLoRA | None) -> tuple[FineTune, int]:
    """Return the base's parts with those that an adapter's folder replaces, and the memory that they take."""
    base, inner = model.base, adapter_folder(folder) if lora else folder
    saved = SavedModules.read(inner) if (inner / "modules.json").is_file() else base.saved
    tuned, nbytes = replace(base, saved=saved), 0
    if lora:
        config = copy.copy(base.config)
        if lora.has_classifier:  # then the base's labels, activation and prompts are those of another head
            if saved is base.saved:
                tuned = replace(tuned, saved=SavedModules(saved.folder))
            config.id2label, config.problem_type = {}, None
            for key in _ACTIVATION_KEYS:
                vars(config).pop(key, None)
        for key, value in read_json(inner / "config.json").items() if read_kind(inner) else ():
            if key in (*_LABEL_KEYS, *_ACTIVATION_KEYS):
                vars(config)[key] = value
        tuned = replace(
            tuned, config=config, lora=lora.weights, head_weights=base.head_weights | lora.head_weights
        )
        nbytes = weight_nbytes([lora.weights, lora.head_weights])

    files = adapter_tokenizer_files(folder) if lora else tokenizer_files(inner)
    vocab_size = lora.vocab_size if lora else base.config.vocab_size
    if source := next((files[name].parent for name in VOCABULARY_FILES if name in files), None):
        own = model.load_tokenizer(source, saved, vocab_size, trust_remote_code=False)
        tuned = replace(tuned, tokenizer_length=own.model_max_length, chat_template=own.chat_template)
        if (content := own.backend_tokenizer.to_str()) != base.tokenizer.backend_tokenizer.to_str():
            tuned, nbytes = (
                replace(tuned, tokenizer=own),
                nbytes + _TOKENIZER_BYTES_PER_CHARACTER * len(content),
            )
    elif vocab_size > base.config.vocab_size:
        raise LoadError(f"The adapter in {folder} adds tokens, but has no tokenizer. Save that beside it.")
    elif TOKENIZER_CONFIG in files and (length := read_json(files[TOKENIZER_CONFIG]).get("model_max_length")):
        tuned = replace(tuned, tokenizer_length=length)
    return tuned, nbytes


def _check_same_body(model: NativeModel, folder: Path) -> None:
    """Raise unless the whole encoder that was saved with a head has the base model's weights."""
    ours, theirs = model.reopen(), model.backbone.open(SavedModules.read(folder).folder, LoadOptions())
    modules = model.backbone.modules
    names = [
        f"{each.name}.{kind}"
        for each in (modules.embedding, *modules.projections)
        for kind in ("weight", "bias")
    ]
    for name in (name.removeprefix(model.backbone.prefix) for name in (*names, *modules.parameters)):
        if name in ours:
            shape = ours.shape(name)
            is_same = name in theirs and theirs.shape(name) == shape
            if not (
                is_same and torch.equal(ours.take(name, *shape).float(), theirs.take(name, *shape).float())
            ):
                raise LoadError(
                    f"The encoder in {folder} is not '{model.identity.source}': its {name} differs. A head "
                    "whose whole encoder was fine-tuned needs a router of its own, with it as `source`."
                )
