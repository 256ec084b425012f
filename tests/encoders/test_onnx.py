"""The cache that lets a router on ONNX Runtime start without torch."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from app.encoders.router import runtimes
from app.encoders.router.heads import TrainedHead
from app.encoders.router.inputs import RouterInputSpec
from app.errors import LoadError
from app.sources import cache_folder
from tests.encoders.test_classifier import TEXTS, classify, load

SERVE = """import json, sys
from pathlib import Path
import app.deployments.models
from app.config import RouterConfig
from app.encoders.classifier import Classifier
from app.messages import ClassifyRequest, Target
encoder, examples = sys.argv[1:]
router = Classifier("it", RouterConfig(source=encoder, examples=examples), Path(encoder), 1)
probs = router.classify(ClassifyRequest(Target("it"), ["cat"])).probs
print(json.dumps([sorted({"torch", "transformers"} & set(sys.modules)), probs.tolist()]))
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


def test_the_cache_serves_only_the_same_files_and_settings(tiny, examples, monkeypatch):
    folder, options = tiny(), {"examples": str(examples)}
    expected = classify(load(folder, **options), TEXTS).probs
    monkeypatch.setattr(runtimes, "load_classifier", refuse)
    np.testing.assert_array_equal(
        classify(load(folder, **options, max_queue_wait_s=1), TEXTS).probs, expected
    )
    for other, changed in [(tiny(seed=1), {}), (folder, {"buckets": [50]})]:
        with pytest.raises(LoadError, match="not now"):
            load(other, **options | changed)

    for file in (*cache_folder("encoders").iterdir(), *cache_folder("onnx").glob("*/*")):
        whole = file.read_bytes()
        for damaged in (b"", whole[:-1], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]):
            file.write_bytes(damaged)
            with pytest.raises(LoadError, match="not now"):
                load(folder, **options)
        file.write_bytes(whole)


def test_a_head_is_fitted_again_when_its_examples_change(tiny, examples):
    folder = tiny()
    assert load(folder, examples=str(examples)).info.labels == ("pet", "rail")
    examples.write_text(examples.read_text().replace("pet", "zoo"))
    assert load(folder, examples=str(examples)).info.labels == ("rail", "zoo")


def test_the_served_head_is_the_trained_one():
    torch.manual_seed(0)
    head = TrainedHead(tuple("abc"), RouterInputSpec(True, (0.5, 2.0)), dim=6)
    head.centre, head.whitening, head.temperature = torch.rand(2, 6), torch.randn(2, 6, 6), torch.tensor(0.3)
    embeddings, features = torch.randn(9, 12), 4 * torch.randn(9, 2)
    served = head.for_serving().probabilities(embeddings.numpy(), features.numpy())
    np.testing.assert_allclose(served, head(embeddings, features).softmax(dim=1).detach(), atol=1e-6)


@pytest.mark.slow
def test_a_second_start_imports_no_torch_and_answers_alike(tiny, examples):
    command, variables = (
        [sys.executable, "-c", SERVE, tiny(), examples],
        os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    first, second = (json.loads(subprocess.check_output(command, env=variables)) for _ in range(2))
    assert (first[0], second) == (["torch", "transformers"], [[], first[1]])


def test_a_cache_that_cannot_be_written_only_costs_a_warning(tiny, examples, tmp_path):
    (tmp_path / "cache").write_text("no folder")
    router = load(tiny(), examples=str(examples))
    assert (router.info.runtime, len(router.info.warnings)) == ("eager", 1)
