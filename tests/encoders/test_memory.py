"""A forward pass that the GPU has no memory for."""

import weakref

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from app.config import RerankerConfig, RouterConfig
from app.encoders.classifier import Classifier
from app.encoders.micro_batches import halve_on_oom
from app.encoders.reranker import Reranker
from app.errors import ModelFault
from app.messages import ClassifyRequest, RerankRequest, Target
from tests.encoders.embedding import ask, load

MAX_TOKENS = 40  # tokens in a pass


def embedder(folder, **options):
    model = load(folder, runtime="eager", **options)
    return lambda *requests: model.encode(list(map(ask, requests))), "vectors"


def custom_embedder(folder):
    return embedder(folder, factory="tests.encoders.factories:Bag")


def reranker(folder):
    model = Reranker(
        "it", RerankerConfig(source=str(folder), device="cpu", runtime="eager"), folder, threads=1
    )
    return lambda *requests: model.encode([RerankRequest(Target("it"), "q", r) for r in requests]), "scores"


def router(folder):
    model = Classifier("it", RouterConfig(source=str(folder), device="cpu", runtime="eager"), folder, 1)
    return lambda *requests: model.encode([ClassifyRequest(Target("it"), r) for r in requests]), "probs"


@pytest.mark.parametrize("build", [embedder, custom_embedder, reranker, router])
def test_micro_batches_shrink_and_only_an_input_that_never_fits_fails(tiny, monkeypatch, build):
    labels = 1 if build is reranker else 2
    serve, field = build(tiny(auto=AutoModelForSequenceClassification, num_labels=labels))
    many, one = [f"train {number} is late" for number in range(20)], ["on time"]
    expected, lookup = serve(many, one), torch.nn.Embedding.forward

    def limited(module, ids):
        if ids.numel() > MAX_TOKENS:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return lookup(module, ids)

    monkeypatch.setattr(torch.nn.Embedding, "forward", limited)
    before, fault, after = serve(many, ["short", "word " * MAX_TOKENS], one)
    assert isinstance(fault, ModelFault)
    assert "out of memory on a single input" in fault.message
    for outcome, unlimited in zip((before, after), expected, strict=True):
        np.testing.assert_allclose(getattr(outcome, field), getattr(unlimited, field), atol=1e-4)


def test_a_failed_pass_is_freed_before_its_halves_run():
    activations = []

    def forward(items):
        assert not any(held() is not None for held in activations)
        activations.append(weakref.ref(hidden := torch.tensor(items)))
        if len(hidden) > 2:
            raise torch.OutOfMemoryError
        return np.array(items)

    assert halve_on_oom(forward, list(range(7))) == list(range(7))
