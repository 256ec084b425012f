import shutil
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from app.encoders import classifier
from app.sources import fetch


@pytest.fixture(scope="session")
def minilm():
    return fetch("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def sst2():
    return fetch("distilbert/distilbert-base-uncased-finetuned-sst-2-english")


@pytest.fixture(scope="module", autouse=True)
def private_process_state(tmp_path_factory):
    """Exports go to a scratch cache, and the engines' thread budget does not outlast their tests."""
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROUNDHOUSE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(classifier, "gc", Mock())  # a full collection takes longer than most of these loads
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tokenizer_folder(minilm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    AutoTokenizer.from_pretrained(minilm).save_pretrained(folder)
    return folder


@pytest.fixture
def tiny(tmp_path, tokenizer_folder):
    """Saves a small random encoder with MiniLM's tokenizer."""

    def save(architecture="bert", auto=AutoModel, seed=0, **overrides):
        folder = tmp_path / f"{architecture}-{seed}"
        shape = {
            "vocab_size": 30522,
            "hidden_size": 24,
            "intermediate_size": 40,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "max_position_embeddings": 100,
            "initializer_range": 0.3,
        }
        torch.manual_seed(seed)
        model = auto.from_config(AutoConfig.for_model(architecture, **shape | overrides))
        for vector in (weight for weight in model.parameters() if weight.ndim == 1):
            vector.data += 0.2 * torch.randn_like(vector)  # biases of 0 and norms of 1 would hide mistakes
        model.save_pretrained(folder)
        return shutil.copytree(tokenizer_folder, folder, dirs_exist_ok=True)

    return save
