"""From an adapter's files to a model: its weights, and any tokenizer, template and defaults of its own."""

import logging
from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

import tokenizers

from app import sources
from app.engine.input_processor import Model, sampling_defaults
from app.engine.model_runner import ModelRunner
from app.errors import LoadError, RoundhouseError
from app.lora.cache import Loaded
from app.memory import trim_heap
from app.messages import AdapterFiles
from app.sources.adapter_files import adapter_fingerprint, check_content, tokenizer_files, weights_file
from app.text.tokenizer import Dialect, Tokenizer, declared_end_tokens

logger = logging.getLogger(__name__)
_BYTES_PER_TOKEN = 1024  # what a tokenizer of an adapter's own is counted as


class AdapterLoader:
    def __init__(self, bare: Model, folder: Path, runner: ModelRunner) -> None:
        self._bare, self._folder, self._runner = bare, folder, runner
        self._tokenizers: WeakValueDictionary[str, Tokenizer] = WeakValueDictionary()

    def estimate(self, files: AdapterFiles) -> int:
        try:
            return weights_file(sources.fetch(files.source, files.revision)).stat().st_size
        except OSError as error:
            raise LoadError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def load(self, files: AdapterFiles) -> Loaded:
        folder = sources.fetch(files.source, files.revision)
        check_content(folder, files)
        try:
            return self._read(folder, files)
        except RoundhouseError:
            raise
        except Exception as error:  # whatever a stranger's files do to a library, only they are refused
            logger.exception("Reading the adapter in %s failed.", folder)
            raise LoadError(f"Cannot read the adapter in {folder}: {error!r}") from error
        finally:
            trim_heap()  # of the file's bytes, and of the adapters that were evicted for it
            check_content(folder, files)  # they may have been overwritten meanwhile

    def _read(self, folder: Path, files: AdapterFiles) -> Loaded:
        bare, adapter, dialect = self._bare, self._runner.load_adapter(folder, files), Dialect.read(folder)
        tokenizer, nbytes = self._tokenizer(folder, adapter.vocab_size), adapter.nbytes
        if tokenizer is not bare.tokenizer:
            dialect = replace(dialect, template=dialect.template or bare.tokenizer.template())
            nbytes += adapter.vocab_size * _BYTES_PER_TOKEN
        model = replace(
            bare,
            fingerprint=adapter_fingerprint(bare.fingerprint, files.digest),
            tokenizer=tokenizer,
            end_tokens=bare.end_tokens | tokenizer.end_tokens(dialect) | declared_end_tokens(folder),
            defaults=bare.defaults | sampling_defaults(folder),
            lora=adapter.lora,
            dialect=dialect,
        )
        foreign = adapter.trained_on and Path(adapter.trained_on).name != Path(bare.config.source).name
        return Loaded(
            model, nbytes, f"It fits, but was trained on '{adapter.trained_on}'." if foreign else None
        )

    def _tokenizer(self, folder: Path, vocab_size: int) -> Tokenizer:
        """Trainers save a copy of the base's beside most adapters, and that is not loaded again."""
        key = sources.fingerprint(tokenizer_files(folder), vocab_size)
        if (tokenizer := self._tokenizers.get(key)) is None:
            tokenizer = self._bare.tokenizer
            if self._has_own_tokens(folder):
                tokenizer = Tokenizer(folder, vocab_size)
            elif vocab_size != tokenizer.vocab_size:
                tokenizer = Tokenizer(self._folder, vocab_size)
            self._tokenizers[key] = tokenizer
        return tokenizer

    def _has_own_tokens(self, folder: Path) -> bool:
        if not (folder / "tokenizer.json").is_file():
            return (folder / "added_tokens.json").is_file()
        own = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        return bool(own.get_vocab() != self._bare.tokenizer.backend.get_vocab())
