"""A GGUF file's tokens, end tokens and sampling defaults, against those that llama-server gave it."""

import json

import pytest

from app import sources
from app.messages import ChatPrompt, TextPrompt, Tool
from app.text.loading import TokenizerLoader
from tests.tokens.gguf_cases import CHAT, RECORDING, SEEDS, SIZE, TEXTS, TOOL, metadata, save_case, save_model

# llama-server has these where a file has none. Ours are OpenAI's.
THEIR_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_settings(model, tmp_path, monkeypatch, seed):
    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path))
    loader = TokenizerLoader(sources.fetch(str(save_case(tmp_path / "m.gguf", model, seed))), SIZE)
    tokenizer, defaults, theirs = loader.base, loader.defaults(), json.loads(RECORDING.read_bytes())[seed]

    assert [tokenizer.encode(TextPrompt(text)) for text in TEXTS] == theirs["texts"]
    assert tokenizer.encode(ChatPrompt(CHAT)) == theirs["chat"]
    if theirs["tools"]:
        assert tokenizer.encode(ChatPrompt(CHAT, tools=(Tool(**TOOL),))) == theirs["tools"]
    assert sorted(tokenizer.eos_tokens) == theirs["ends"]
    assert list((THEIR_DEFAULTS | defaults.sampling).values()) == pytest.approx(theirs["sampling"])
    assert list(defaults.suppress_tokens) == (metadata(seed)["/tokenizer.ggml.suppress_tokens"] or [])
