"""Loads a LoRA adapter's folder: its weights, and any tokenizer, chat template and sampling defaults."""

import logging
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from app import sources
from app.engine.model_runner import ModelRunner
from app.engine.served_model import ServedModel
from app.errors import LoadError, RoundhouseError
from app.kernels.memory import trim_heap
from app.lora.cache import LoadResult
from app.messages import AdapterFiles
from app.sources.adapter_files import (
    adapter_fingerprint,
    adapter_folder,
    adapter_tokenizer_files,
    check_content,
    weights_file,
)
from app.sources.base_identity import describe_change, identify, is_named_base, is_recorded_base
from app.text.loading import TokenizerLoader

logger = logging.getLogger(__name__)


class AdapterLoader:
    """Builds a `ServedModel` from the base model and an adapter's files. It is called on several threads."""

    def __init__(
        self, base_model: ServedModel, base_folder: Path, runner: ModelRunner, tokenizers: TokenizerLoader
    ) -> None:
        self._base_model, self._runner, self._tokenizers = base_model, runner, tokenizers
        self._identity = identify(base_model.config.source, base_model.config.revision, base_folder)
        self._is_recorded_base = cache(partial(is_recorded_base, base=self._identity))

    def estimate_bytes(self, files: AdapterFiles) -> int:
        """Estimate an adapter's memory as the size of its weights file."""
        try:
            return weights_file(adapter_folder(sources.fetch_adapter(files))).stat().st_size
        except OSError as error:
            raise LoadError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def load(self, files: AdapterFiles) -> LoadResult[ServedModel]:
        """Load an adapter. Its files must have the requested digest both before and after they are read."""
        folder = sources.fetch_adapter(files)
        check_content(folder, files)
        try:
            return self._read(folder, files)
        except RoundhouseError:
            raise
        except Exception as error:  # untrusted files can raise anything, and must fail only this adapter
            logger.exception("Reading the adapter in %s failed.", folder)
            raise LoadError(f"Cannot read the adapter in {folder}: {error!r}") from error
        finally:
            trim_heap()  # releases the memory of the file's bytes, and of the adapters evicted for this one
            check_content(folder, files)  # they may have been overwritten meanwhile

    def _read(self, folder: Path, files: AdapterFiles) -> LoadResult[ServedModel]:
        base, adapter = self._base_model, self._runner.load_adapter(adapter_folder(folder), files)
        named = adapter.base_model_name
        is_named = is_named_base(named, self._identity) if named else True
        check = partial(self._check_base, named if is_named is False else None)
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
        warnings = list(adapter.warnings)
        if not is_named:
            warnings.append(f"It fits, but was trained on '{named}'.")
        if model.profile.warning and not base.profile.warning:
            warnings.append(model.profile.warning)
        if model.defaults.warning and model.defaults.warning != base.defaults.warning:
            warnings.append(model.defaults.warning)
        return LoadResult(model, adapter.nbytes + nbytes, " ".join(warnings) or None, check)

    def _check_base(self, other_base: str | None, files: AdapterFiles) -> None:
        """Raise if an adapter belongs to another model. `other_base` is one that its config names."""
        if files.recorded_base and not self._is_recorded_base(files.recorded_base):
            raise LoadError(describe_change(files.base, files.recorded_base, self._identity, files.is_pushed))
        if other_base and not files.ignore_base_mismatch:
            option = "--ignore-base-mismatch" if files.is_pushed else "ignore_base_mismatch: true"
            raise LoadError(
                f"It was trained on '{other_base}', but '{files.base}' is '{self._identity.source}'. "
                f"Add it to a generator of that model or, to serve it here anyway, give it `{option}`."
            )
