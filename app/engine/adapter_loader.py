"""Loads a LoRA adapter's folder: its weights, and any tokenizer, chat template and sampling defaults."""

import logging
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from weakref import WeakValueDictionary

import tokenizers

from app import sources
from app.engine.model_runner import ModelRunner
from app.engine.served_model import ServedModel, read_sampling_defaults
from app.errors import LoadError, RoundhouseError
from app.lora.cache import LoadResult
from app.memory import trim_heap
from app.messages import AdapterFiles
from app.sources.adapter_files import adapter_fingerprint, check_content, tokenizer_files, weights_file
from app.sources.base_identity import describe_change, identify, is_named_base, is_recorded_base
from app.text.chat_template import ChatTemplateConfig
from app.text.tokenizer import Tokenizer, configured_eos_tokens

logger = logging.getLogger(__name__)
_TOKENIZER_BYTES_PER_TOKEN = 1024  # an estimate, to count an adapter's own tokenizer in the cache's size


class AdapterLoader:
    """Builds a `ServedModel` from the base model and an adapter's files. It is called on several threads."""

    def __init__(self, base_model: ServedModel, base_folder: Path, runner: ModelRunner) -> None:
        self._base_model, self._base_folder, self._runner = base_model, base_folder, runner
        self._tokenizers: WeakValueDictionary[str, Tokenizer] = WeakValueDictionary()
        self._identity = identify(base_model.config.source, base_model.config.revision, base_folder)
        self._is_recorded_base = cache(partial(is_recorded_base, base=self._identity))

    def estimate_bytes(self, files: AdapterFiles) -> int:
        """Estimate an adapter's memory as the size of its weights file."""
        try:
            return weights_file(sources.fetch_adapter(files)).stat().st_size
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
        base, adapter = self._base_model, self._runner.load_adapter(folder, files)
        named = adapter.base_model_name
        is_named = is_named_base(named, self._identity) if named else True
        check = partial(self._check_base, named if is_named is False else None)
        check(files)
        overrides = ChatTemplateConfig.from_folder(folder, base.config.tool_format)
        tokenizer, nbytes = self._tokenizer_for(folder, adapter.vocab_size)
        if not (overrides.template or tokenizer.chat_template().source):
            overrides = replace(overrides, template=base.tokenizer.chat_template().source)
        model = replace(
            base,
            fingerprint=adapter_fingerprint(base.fingerprint, files.digest),
            tokenizer=tokenizer,
            eos_tokens=base.eos_tokens | tokenizer.eos_tokens(overrides) | configured_eos_tokens(folder),
            sampling_defaults=base.sampling_defaults | read_sampling_defaults(folder),
            lora=adapter.lora,
            chat_template_config=overrides,
        )
        warnings = list(adapter.warnings)
        if not is_named:
            warnings.append(f"It fits, but was trained on '{named}'.")
        if model.profile.warning and not base.profile.warning:
            warnings.append(model.profile.warning)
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

    def _tokenizer_for(self, folder: Path, vocab_size: int) -> tuple[Tokenizer, int]:
        """Return an adapter's tokenizer and the memory that it adds, which is none if it is loaded already.

        A tokenizer that was saved with the adapter is the one that it was trained with, so it comes first.
        """
        key = sources.fingerprint(tokenizer_files(folder), vocab_size)
        if tokenizer := self._tokenizers.get(key):
            return tokenizer, 0
        tokenizer = base = self._base_model.tokenizer
        if self._has_own_vocabulary(folder):
            tokenizer = Tokenizer(folder, vocab_size)
        elif (file := folder / "tokenizer.json").is_file() and not base.matches(file):
            tokenizer = Tokenizer(self._base_folder, vocab_size, file)
        elif vocab_size != base.vocab_size:
            tokenizer = Tokenizer(self._base_folder, vocab_size)
        self._tokenizers[key] = tokenizer
        return tokenizer, 0 if tokenizer is base else vocab_size * _TOKENIZER_BYTES_PER_TOKEN

    def _has_own_vocabulary(self, folder: Path) -> bool:
        if not (folder / "tokenizer.json").is_file():
            has_config = (folder / "tokenizer_config.json").is_file()
            return has_config and any(
                (folder / name).is_file() for name in ("vocab.json", "added_tokens.json")
            )
        own = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        return bool(own.get_vocab() != self._base_model.tokenizer.backend.get_vocab())
