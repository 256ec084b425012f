"""A user's own `(ids, mask, features)` module as a router."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from app.config import RouterConfig
from app.encoders.classifier import Classifier
from app.encoders.router.runners import OnnxRunner
from app.errors import InvalidRequest, LoadError, ModelFault
from app.messages import ClassifyRequest, Target

MODULES = """
import torch

class Batched(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(30522, 4)
        self.head = torch.nn.Linear(4 + 4 + 3, 2)

    def pooled(self, ids, mask):  # it reads positions and the width, so padding changes its output
        return (self.words(ids) * (mask * mask.cumsum(1))[..., None]).mean(1) / 8

    def forward(self, ids, mask, features):
        return self.head(torch.cat([self.pooled(ids, mask).reshape(-1, 8), features], dim=1))

class Single(Batched):
    def forward(self, ids, mask, features):
        rows = self.pooled(ids, mask)
        return self.head(torch.cat([rows[0], rows[1], features[0]]))

class FirstPairOnly(Batched):  # it takes a batch without complaint, and gets it wrong
    def forward(self, ids, mask, features):
        pair = self.pooled(ids, mask)[:2].reshape(1, 8)
        return self.head(torch.cat([pair.expand(features.shape[0], 8), features], dim=1))

class OnBert(torch.nn.Module):
    def __init__(self, source):
        super().__init__()
        self.bert = __import__("transformers").AutoModel.from_pretrained(source)

    def forward(self, ids, mask, features):
        return self.bert(ids, attention_mask=mask).last_hidden_state[::2, 0, :2]

class Raising(Batched):
    def forward(self, ids, mask, features):
        if features.max() > 100:
            raise ValueError("too loud")
        return super().forward(ids, mask, features)
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "voice_routers.py").write_text(MODULES)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    module = __import__("voice_routers").Batched()
    torch.save({"model_state_dict": module.state_dict()}, "voice.pt")
    return module


def load(name, folder, **options):
    keys = {
        "labels": ["quick", "deep"],
        "features": 3,
        "buckets": [8, 16],
        "checkpoint": "voice.pt",
    } | options
    config = RouterConfig(source=str(folder), device="cpu", factory=f"voice_routers:{name}", **keys)
    return Classifier("voice", config, folder, threads=1)


def request(text, history="", features=()):
    return ClassifyRequest(Target("voice"), [text], True, history, features)


@pytest.mark.parametrize(("name", "rows"), [("Batched", 4), ("Single", 2), ("FirstPairOnly", 2)])
def test_it_is_compiled_and_batched_where_that_is_right(module, minilm, monkeypatch, name, rows):
    router, tokenizer = load(name, minilm), AutoTokenizer.from_pretrained(minilm)
    assert (router.info.runtime, router.info.uses_history, router.info.features) == ("onnx", True, 3)

    def expected(text, history, features, bucket):
        tokens = tokenizer([text, history], padding="max_length", max_length=bucket, return_tensors="pt")
        return module(tokens.input_ids, tokens.attention_mask, torch.tensor([features])).softmax(1).detach()

    shapes, run = [], OnnxRunner.__call__
    monkeypatch.setattr(OnnxRunner, "__call__", lambda self, b: shapes.append(b.ids.shape) or run(self, b))
    start, end, recent = "a b c d e f g", "t u v w x y z", "one two three four five six seven " * 2
    requests = [
        request("why", "it rains", (0.5, -1.0, 0.25)),
        request(f"{start} {'and ' * 50} {end}", "long ago " * 5000 + recent),
        request("thanks"),
    ]
    answers = [
        expected("why", "it rains", [0.5, -1.0, 0.25], 8),
        expected(f"{start} {end}", recent, [0.0] * 3, 16),
        expected("thanks", "", [0.0] * 3, 8),
    ]
    np.testing.assert_allclose([each.probs for each in router.encode(requests)], answers, atol=1e-5)
    assert (shapes[0], shapes[-1]) == ((rows, 8), (2, 16))


def test_a_branch_that_no_check_takes_is_not_traced_away(module, minilm):
    router = load("Raising", minilm)
    assert router.info.runtime == "eager"
    assert "reads a tensor's value" in router.info.warnings[0]
    assert isinstance(router.encode([request("hi", features=(0.0, 0.0, 101.0))])[0], ModelFault)


@pytest.mark.slow
def test_a_module_around_a_transformers_model_is_still_exported(module, minilm):
    router = load("OnBert", minilm, checkpoint=None, factory_args={"source": str(minilm)})
    assert (router.info.runtime, router.info.warnings) == ("onnx", ())


def test_a_bad_request_fails_alone(module, minilm):
    wrong = [(1.0,), (1.0, 2.0, float("nan")), (0.0, 0.0, 101.0)]
    requests = [request("hi", features=features) for features in wrong] + [
        request("hi", "\ud800"),
        request("hi"),
    ]
    *errors, answer = load("Raising", minilm, runtime="eager").encode(requests)
    assert [type(error) for error in errors] == [InvalidRequest, InvalidRequest, ModelFault, InvalidRequest]
    assert [error.param for error in errors] == ["features", "features", None, "history"]
    assert answer.labels == ("quick", "deep")


def test_a_config_that_does_not_fit_the_module_is_refused(module, minilm):
    with pytest.raises(LoadError, match="gives 2 logits, and `labels` names 3"):
        load("Batched", minilm, labels=["a", "b", "c"])
    with pytest.raises(LoadError, match=r"ids of shape \[2, 8\] and features of shape \[1, 7\]"):
        load("Batched", minilm, features=7)
