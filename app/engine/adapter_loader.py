"""Loads a LoRA adapter's folder: its weights, and any tokenizer, chat template and sampling defaults."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from app import sources
from app.engine.model_runner import ModelRunner
from app.engine.served_model import ServedModel
from app.lora.cache import LoadResult
from app.lora.reading import BaseCheck, read_unchanged
from app.messages import AdapterFiles
from app.sources.adapter_files import (
    adapter_fingerprint,
    adapter_folder,
    adapter_tokenizer_files,
    estimate_bytes,
)
from app.sources.base_identity import identify
from app.text.loading import TokenizerLoader


class AdapterLoader:
    """Builds a `ServedModel` from the base model and an adapter's files. It is called on several threads."""

    def __init__(
        self, base_model: ServedModel, base_folder: Path, runner: ModelRunner, tokenizers: TokenizerLoader
    ) -> None:
        self._base_model, self._runner, self._tokenizers = base_model, runner, tokenizers
        self._identity = identify(base_model.config.source, base_model.config.revision, base_folder)

    def estimate_bytes(self, files: AdapterFiles) -> int:
        return estimate_bytes(sources.fetch_adapter(files))

    def load(self, files: AdapterFiles) -> LoadResult[ServedModel]:
        return read_unchanged(files, partial(self._read, files=files))

    def _read(self, folder: Path, files: AdapterFiles) -> LoadResult[ServedModel]:
        base, adapter = self._base_model, self._runner.load_adapter(adapter_folder(folder), files)
        check = BaseCheck(self._identity, adapter.base_model_name)
        check(files)
        own_files = adapter_tokenizer_files(folder)
        tokenizer, nbytes = self._tokenizers.load(own_files, adapter.vocab_size)
        model = replace(
            base,
            fingerprint=adapter_fingerprint(base.fingerprint, files.digest),
            tokenizer=tokenizer,
            defaults=self._tokenizers.defaults(own_files),
            lora=adapter.lora,
            image_reader=base.image_reader
            and base.image_reader.for_adapter(
                own_files, tokenizer.vocabulary.backend, adapter.tower, files.digest
            ),
        )
        warnings = [*adapter.warnings, *check.warnings]
        if model.profile.warning and not base.profile.warning:
            warnings.append(model.profile.warning)
        if model.defaults.warning and model.defaults.warning != base.defaults.warning:
            warnings.append(model.defaults.warning)
        return LoadResult(model, adapter.nbytes + nbytes, " ".join(warnings) or None, check)
