import shutil

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from tokenizers import decoders, models, normalizers
from transformers import TokenizersBackend

from app.config import GeneratorConfig
from app.engine import input_processor
from app.engine.served_model import ServedModel
from app.sources import fetch
from app.text.loading import TokenizerLoader
from tests.checkpoints import save_adapter, save_decoder
from tests.text.asking import EngineWithAdapters
from tests.text.templates import TEMPLATES, save_tokenizer, with_template
from tests.tokenizer_cache import tokenizer_cache  # noqa: F401


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_decoder(folder / "base")
    save_adapter(folder / "a", folder / "base", seed=1)
    save_adapter(folder / "b", folder / "base", seed=2, r=3, use_rslora=True)
    weights = shutil.copytree(folder / "a", folder / "nan") / "adapter_model.safetensors"
    save_file({name: tensor * torch.nan for name, tensor in load_file(weights).items()}, weights)
    return folder


@pytest.fixture
def start(folder):
    started = []

    def start(base=folder / "base", adapters=None, configured=None, **config):
        adapters = {name: folder / name for name in ("a", "b", "nan")} if adapters is None else adapters
        config = GeneratorConfig(source=str(base), adapters=configured or {}, **config)
        draft = config.draft_model and fetch(config.draft_model)
        started.append(EngineWithAdapters(config, base, adapters, 2, draft))
        return started[-1]

    yield start
    for generator in started:
        generator.close()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    bare = TokenizerLoader(folder, save_tokenizer(folder) + 5).base

    def model(template):
        config = TEMPLATES[template] if isinstance(template, str) else template
        return ServedModel("f", GeneratorConfig(source="x"), 32768, with_template(bare, config))

    return model


@pytest.fixture(scope="session")
def sentencepiece_model(tmp_path_factory):
    """Like Llama 2's, its tokenizer puts a space before every text."""
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        *map(chr, range(33, 127)),
    ]
    backend = tokenizers.Tokenizer(
        models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    folder = tmp_path_factory.mktemp("sentencepiece")
    TokenizersBackend(tokenizer_object=backend, eos_token="</s>", chat_template=template).save_pretrained(
        folder
    )
    return ServedModel("f", GeneratorConfig(source="x"), 4096, TokenizerLoader(folder, len(pieces)).base)


@pytest.fixture(autouse=True)
def a_delta_for_each_token(monkeypatch):
    """These models are so quick that several tokens would share a delta."""
    monkeypatch.setattr(input_processor, "STREAM_INTERVAL_S", 0)
