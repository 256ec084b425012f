"""Builds the slow parts of each tokenizer once in a process. They take most of a tiny model's start."""

import pytest

from app.sources.digests import fingerprint_by_name
from app.text import vocabulary
from app.text.saved_tokenizer import SavedTokenizer

MAX_ENTRIES = 8  # each takes tens of megabytes
_built = {}  # by all that they are built from, with the most recently used last


def _once(key, build):
    _built[key] = value = _built.pop(key, None) or build()
    for old in list(_built)[:-MAX_ENTRIES]:
        _built.pop(old, None)
    return value


@pytest.fixture(scope="module", autouse=True)
def tokenizer_cache():
    load, byte_vocabulary = SavedTokenizer.load, vocabulary.ByteVocabulary

    def load_once(saved, default_config):
        key = fingerprint_by_name(saved.files, default_config)
        backend, named_tokens = _once(key, lambda: load(saved, default_config))
        return backend, dict(named_tokens)

    def byte_vocabulary_once(backend, size, marker_tokens):
        key = backend.to_str(), backend.encode_special_tokens, size, marker_tokens
        return _once(key, lambda: byte_vocabulary(backend, size, marker_tokens))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SavedTokenizer, "load", load_once)
        patch.setattr(vocabulary, "ByteVocabulary", byte_vocabulary_once)
        yield
