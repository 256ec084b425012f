"""What an encoder runs on a GPU: half precision, and torch's `varlen_attn` over a stand-in for its kernel."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
from transformers import AutoModelForSequenceClassification

from app.config import EmbedderConfig, RerankerConfig
from app.encoders.models.dtypes import pick_encoder_dtype
from app.encoders.reranker import Reranker
from app.kernels import encoder
from app.messages import RerankRequest, Target
from tests.encoders.embedding import FAMILIES, TEXTS, embed, load

pytestmark = pytest.mark.slow

SHAPE = {"hidden_size": 32, "initializer_range": 0.1}  # the kernel takes heads of a multiple of 8


class Flash:
    """Refuses what FlashAttention refuses, and like it reads no more than `max_seqlen` tokens of a text."""

    def __init__(self):
        self.calls = []  # the tokens of each

    def __call__(self, query, key, value, cu_seqlens, cu_seqlens_k, max_seqlen, *_, scale=None, **__):
        if query.dtype == torch.float32:
            raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
        assert cu_seqlens.dtype == cu_seqlens_k.dtype == torch.int32
        assert all(x.ndim == 3 and x.stride(2) == 1 and x.shape[2] % 8 == 0 for x in (query, key, value))
        self.calls.append(len(query))
        output = torch.full_like(query, torch.nan)
        for start, end in pairwise(cu_seqlens.tolist()):
            own = slice(start, min(end, start + max_seqlen))
            scores = torch.einsum("qhd,khd->hqk", query[own].float(), key[own].float())
            weights = (scores * (scale or query.shape[2] ** -0.5)).softmax(-1)
            output[own] = torch.einsum("hqk,khd->qhd", weights, value[own].float())
        return output, *(torch.empty(0) for _ in range(4))


@pytest.fixture
def flash(monkeypatch):
    monkeypatch.setattr(encoder, "VARLEN_DEVICES", {"cpu"})
    kernel = Flash()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", kernel, "CPU")
        yield kernel


def min_cosine(embedder, folder, texts=TEXTS):
    """The least cosine between a vector and the library's in float32."""
    oracle = SentenceTransformer(str(folder), device="cpu", local_files_only=True)
    vectors = embed(embedder, texts).vectors
    assert vectors.dtype == np.float32
    return np.vecdot(vectors, oracle.encode(texts, normalize_embeddings=True)).min()


@pytest.mark.parametrize(("dtype", "least"), [("float16", 0.9999), ("bfloat16", 0.999)])
def test_half_precision_matches_sentence_transformers(flash, minilm, dtype, least):
    embedder = load(minilm, dtype=dtype)
    assert (embedder.info.runtime, embedder.info.dtype, embedder.info.warnings) == ("packed", dtype, ())
    assert min_cosine(embedder, minilm) > least

    flash.calls.clear()
    tokens = embed(embedder, TEXTS[:5]).tokens
    assert flash.calls == [tokens] * 6  # a call for each layer, and not one token of padding


@pytest.mark.parametrize("mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_every_pooling_and_a_dense_layer(flash, tiny, tmp_path, mode):
    modules = [Transformer(str(tiny(**SHAPE))), Pooling(32, mode), Dense(32, 7)]
    SentenceTransformer(modules=modules, device="cpu").save(str(tmp_path / "model"), create_model_card=False)
    embedder = load(tmp_path / "model", dtype="float16")
    assert embedder.info.runtime == "packed"
    assert min_cosine(embedder, tmp_path / "model") > 0.9999


@pytest.mark.parametrize("architecture", FAMILIES)
def test_each_family_runs_on_the_torch_kernels(flash, tiny, architecture):
    folder = tiny(architecture, **SHAPE | FAMILIES[architecture])
    assert min_cosine(load(folder, dtype="float16"), folder) > 0.9999


def test_a_reranker_takes_the_same_path(flash, tiny):
    folder = tiny(auto=AutoModelForSequenceClassification, num_labels=1, **SHAPE)
    reranker = Reranker("it", RerankerConfig(source=str(folder), device="cpu", dtype="float16"), folder, 1)
    [outcome] = reranker.encode([RerankRequest(Target("it"), "a cat", TEXTS[:5])])
    expected = CrossEncoder(str(folder), device="cpu").predict([("a cat", text) for text in TEXTS[:5]])
    assert (reranker.info.runtime, flash.calls[-1]) == ("packed", outcome.tokens)
    np.testing.assert_allclose(outcome.scores, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [
        ("bert", {}, torch.float16),
        ("gemma3_text", {}, torch.float32),
        ("bert", {"factory": "mine:build"}, torch.float32),
        ("bert", {"arithmetic": "exact"}, torch.float32),
        ("bert", {"dtype": "bfloat16"}, torch.bfloat16),
    ],
)
def test_a_gpus_default_keeps_vectors_close_to_float32(tmp_path, monkeypatch, model_type, settings, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    config = EmbedderConfig(source="unused", **settings)
    assert pick_encoder_dtype(config, torch.device("cuda"), tmp_path) == expected
