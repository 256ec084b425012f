"""Embedders and rerankers on ONNX Runtime, and the cache that lets all encoders start without torch."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForSequenceClassification

from app.config import RerankerConfig, RouterConfig
from app.encoders import loading, onnx_graph
from app.encoders.reranker import Reranker
from app.encoders.router.classifier import Classifier
from app.encoders.router.heads import TrainedHead
from app.encoders.router.inputs import RouterInputSpec
from app.errors import LoadError
from app.messages import ClassifyRequest, RerankRequest, Target
from app.sources import cache_folder
from tests.encoders.embedding import TEXTS, embed, load

SERVE_ALL = """import json, sys
from pathlib import Path
import app.deployments.models
from app.config import EmbedderConfig, RerankerConfig, RouterConfig
from app.encoders.embedder import Embedder
from app.encoders.reranker import Reranker
from app.encoders.router.classifier import Classifier
from app.messages import ClassifyRequest, EmbedRequest, RerankRequest, Target
encoder, scorer, examples = sys.argv[1:]
it = Target("it")
embedder = Embedder("it", EmbedderConfig(source=encoder), Path(encoder), 1)
[vectors] = embedder.encode([EmbedRequest(it, ["cat"])])
reranker = Reranker("it", RerankerConfig(source=scorer), Path(scorer), 1)
[scores] = reranker.encode([RerankRequest(it, "a", ["b"])])
router = Classifier("it", RouterConfig(source=encoder, examples=examples), Path(encoder), 1)
results = vectors.vectors, scores.scores, router.classify(ClassifyRequest(it, ["cat"])).probs
print(json.dumps([sorted({"torch", "transformers"} & set(sys.modules)), [each.tolist() for each in results]]))
"""


@pytest.fixture
def examples(tmp_path):
    (path := tmp_path / "examples.csv").write_text(
        "text,label\nred cat,pet\nbig dog,pet\ntrain,rail\nline,rail\n"
    )
    return path


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path / "cache"))


def refuse(*_):
    raise RuntimeError("not now")


def test_minilm_gives_the_librarys_vectors_and_keeps_its_fingerprint(minilm):
    embedder = load(minilm, runtime="auto")
    assert (embedder.info.runtime, embedder.info.fingerprint) == ("onnx", load(minilm).info.fingerprint)
    expected = SentenceTransformer(str(minilm), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(embed(embedder, TEXTS).vectors, expected, atol=1e-5)


@pytest.mark.parametrize("architecture", ["bert", "xlm-roberta"])
def test_a_reranker_gives_the_librarys_scores(tiny, architecture):
    folder = tiny(architecture, AutoModelForSequenceClassification, num_labels=1, pad_token_id=0)
    reranker = Reranker("it", RerankerConfig(source=str(folder), device="cpu"), folder, 1)
    [result] = reranker.encode([RerankRequest(Target("it"), "Where?", TEXTS[:5])])
    expected = CrossEncoder(str(folder), device="cpu").predict([("Where?", text) for text in TEXTS[:5]])
    assert reranker.info.runtime == "onnx"
    np.testing.assert_allclose(result.scores, expected, atol=1e-4)


def test_a_failed_export_leaves_the_model_on_torch(tiny, monkeypatch):
    folder = tiny()
    monkeypatch.setattr(onnx_graph, "_export", refuse)
    embedder = load(folder, runtime="auto")
    assert (embedder.info.runtime, "not now" in embedder.info.warnings[0]) == ("packed", True)
    np.testing.assert_array_equal(embed(embedder, TEXTS[:5]).vectors, embed(load(folder), TEXTS[:5]).vectors)
    with pytest.raises(LoadError, match="`runtime: onnx` needs"):
        load(folder, runtime="onnx", dtype="bfloat16")


def test_the_cache_serves_only_the_same_files_and_settings(tiny, monkeypatch):
    folder = tiny()
    expected = embed(load(folder, runtime="auto"), TEXTS[:5]).vectors
    monkeypatch.setattr(loading, "load_embedder", refuse)
    np.testing.assert_array_equal(
        embed(load(folder, runtime="auto", max_queue_wait_s=1), TEXTS[:5]).vectors, expected
    )
    for other, options in [(tiny(seed=1), {}), (folder, {"max_length": 50})]:
        with pytest.raises(LoadError, match="not now"):
            load(other, runtime="auto", **options)

    for file in (*cache_folder("encoders").iterdir(), *cache_folder("onnx").glob("*/*")):
        whole = file.read_bytes()
        for damaged in (b"", whole[:-1], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]):
            file.write_bytes(damaged)
            with pytest.raises(LoadError, match="not now"):
                load(folder, runtime="auto")
        file.write_bytes(whole)


def test_a_head_is_fitted_again_when_its_examples_change(tiny, examples):
    def labels():
        router = Classifier("it", RouterConfig(source="x", device="cpu", examples=str(examples)), folder, 1)
        return router.classify(ClassifyRequest(Target("it"), ["cat"])).labels

    folder = tiny()
    assert labels() == ("pet", "rail")
    examples.write_text(examples.read_text().replace("pet", "zoo"))
    assert labels() == ("rail", "zoo")


def test_the_served_head_is_the_trained_one():
    torch.manual_seed(0)
    head = TrainedHead(tuple("abc"), RouterInputSpec(True, (0.5, 2.0)), dim=6)
    head.centre, head.whitening, head.temperature = torch.rand(2, 6), torch.randn(2, 6, 6), torch.tensor(0.3)
    embeddings, features = torch.randn(9, 12), 4 * torch.randn(9, 2)
    served = head.for_serving().probabilities(embeddings.numpy(), features.numpy())
    np.testing.assert_allclose(served, head(embeddings, features).softmax(dim=1).detach(), atol=1e-6)


@pytest.mark.slow
def test_a_second_start_imports_no_torch_and_answers_alike(tiny, examples):
    scorer = tiny(auto=AutoModelForSequenceClassification, num_labels=1, seed=1)
    command, variables = (
        [sys.executable, "-c", SERVE_ALL, tiny(), scorer, examples],
        os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    first, second = (json.loads(subprocess.check_output(command, env=variables)) for _ in range(2))
    assert (first[0], second) == (["torch", "transformers"], [[], first[1]])


def test_a_cache_that_cannot_be_written_only_costs_a_warning(tiny, tmp_path):
    (tmp_path / "cache").write_text("no folder")
    embedder = load(tiny(), runtime="auto")
    assert (embedder.info.runtime, len(embedder.info.warnings)) == ("packed", 1)
