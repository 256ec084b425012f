"""`runtime: compiled`, with the real `torch.compile` and a stand-in for CUDA graphs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from app.config import RouterConfig
from app.controller.reports import ReplicaReport
from app.deployments.models import EncoderReplica
from app.encoders.classifier import Classifier
from app.encoders.router.compiled_runner import capture_shapes
from app.messages import ClassifyRequest, Target
from tests.encoders.graphs import FakeGpu

pytestmark = pytest.mark.slow

SENTENCE = "trains leave from the old shed at seven but never on a wet day"
WORDS = SENTENCE.split()
TEXTS = [" ".join(WORDS[start : start + length]) for start in (0, 1) for length in range(1, 13)]


@pytest.fixture
def gpu(monkeypatch):
    return FakeGpu(monkeypatch)


def load(folder, **options):
    config = RouterConfig(source=str(folder), **{"buckets": [8, 16]} | options)
    return Classifier("auto", config.model_copy(update={"device": "cpu"}), folder, threads=1)


def voice(minilm, style="batched", **options):
    module = {"factory": "tests.encoders.factories:Voice", "factory_args": {"style": style}}
    return load(minilm, labels=["quick", "deep"], features=1, **module, **options)


def probs(router, texts=TEXTS, **options):
    return router.classify(ClassifyRequest(Target("auto"), texts, **options)).probs


def fail(*_):
    raise RuntimeError("no such kernel")


def test_the_shapes_reach_each_buckets_largest_batch():
    shapes = capture_shapes({8: 6, 16: 4, 512: 1})
    assert shapes == [(1, 8), (2, 8), (4, 8), (6, 8), (1, 16), (2, 16), (4, 16), (1, 512)]


@pytest.mark.parametrize("source", ["checkpoint", "examples"])
def test_a_transformer_is_compiled_and_equals_eager(gpu, tiny, tmp_path, source):
    folder, options = tiny(auto=AutoModelForSequenceClassification, num_hidden_layers=1), {}
    if source == "examples":
        rows = [f"{text},{'ab'[index % 2]},{TEXTS[-index]}" for index, text in enumerate(TEXTS)]
        (tmp_path / "routes.csv").write_text("\n".join(["text,label,history", *rows]))
        options = {"examples": str(tmp_path / "routes.csv")}
    router, eager = load(folder, **options), load(folder, runtime="eager", **options)
    assert (router.info.runtime, router.info.warnings) == ("compiled", ())
    assert router.info.fingerprint == eager.info.fingerprint
    assert gpu.compilations <= 2  # a batch of one, and any other size
    np.testing.assert_allclose(probs(router), probs(eager), atol=1e-4)


def test_graphs_are_warmed_on_the_thread_that_serves(gpu, minilm):
    threads = set()
    gpu.before_replay = lambda: threads.add(threading.get_ident())
    router = voice(minilm, buckets=[16])
    assert threads
    probs(router)
    assert len(threads) == 1


def test_batches_are_padded_to_the_next_captured_shape(gpu, minilm):
    router = voice(minilm, runtime="compiled")
    assert set(gpu.replayed) == {(2, 8), (4, 8), (8, 8), (2, 16), (4, 16)}  # two sequences an input
    gpu.replayed.clear()
    probs(router, ["short"] * 7 + [TEXTS[-1]])
    assert gpu.replayed == [(8, 8), (8, 8), (2, 16)]


@pytest.mark.parametrize("style", ["batched", "single", "specialised"])
def test_no_request_compiles_and_none_gets_anothers_outputs(gpu, minilm, style):
    buckets = [2, 8, 16] if style == "specialised" else [8, 16]
    router, eager = (voice(minilm, style, runtime=runtime, buckets=buckets) for runtime in ("auto", "eager"))
    compilations = gpu.compilations
    assert compilations > torch._dynamo.config.recompile_limit or style != "specialised"
    torch._dynamo.reset()  # any call that went through dynamo would now compile

    def ask(router, count):
        with [torch.enable_grad, torch.no_grad, torch.inference_mode][count % 3]():
            return probs(router, TEXTS[:count], history=TEXTS[count % 5], features=(count / 10,))

    counts = range(1, len(TEXTS))
    with ThreadPoolExecutor(4) as callers:
        answers = list(callers.map(lambda count: ask(router, count), counts))
    for count, answer in zip(counts, answers, strict=True):
        np.testing.assert_allclose(answer, ask(eager, count), atol=1e-5)
    assert (router.info.runtime, gpu.compilations) == ("compiled", compilations)


@pytest.mark.parametrize(
    ("style", "faults", "cause"),
    [
        ("batched", {"lower": fail}, "no such kernel"),
        ("batched", {"distort": lambda out, shape: out + (shape == (4, 16))}, "by 1 at 16 tokens"),
        ("batched", {"distort": lambda out, shape: out * torch.nan}, "by nan"),
        ("branching", {}, "Data-dependent"),
    ],
)
def test_a_failure_at_load_serves_the_same_weights_eagerly(gpu, minilm, caplog, style, faults, cause):
    vars(gpu).update(faults)
    router, eager = voice(minilm, style), voice(minilm, style, runtime="eager")
    [warning] = router.info.warnings
    assert (router.info.runtime, router.info.fingerprint) == ("eager", eager.info.fingerprint)
    assert cause in warning
    assert "'auto' runs eagerly" in caplog.text
    np.testing.assert_array_equal(probs(router, features=(101.0,)), probs(eager, features=(101.0,)))


@pytest.mark.parametrize(
    ("dtype", "error", "runtime"),
    [
        ("bfloat16", 0.02, "compiled"),
        ("bfloat16", 0.2, "eager"),
        ("float16", 0.02, "eager"),
        ("float32", 0.005, "eager"),
    ],
)
def test_the_parity_check_allows_for_the_types_rounding(gpu, minilm, dtype, error, runtime):
    gpu.distort = lambda outputs, _: outputs * (1 + error)
    assert voice(minilm, dtype=dtype, buckets=[16]).info.runtime == runtime


def test_a_later_failure_is_answered_eagerly_and_reported(gpu, minilm, caplog):
    router = voice(minilm)
    expected, loaded = probs(router), ReplicaReport(router.info)
    gpu.before_replay = fail
    for _ in range(2):
        np.testing.assert_allclose(probs(router), expected, atol=1e-5)

    replica = SimpleNamespace(engine=router, _report=loaded, _cache_warning=None, describe=lambda same: same)
    info = EncoderReplica.current_report(replica).info
    assert (loaded.info.runtime, info.runtime) == ("compiled", "eager")
    assert info.fingerprint == loaded.info.fingerprint
    assert info.warnings == (
        "Running eagerly, because the compiled model failed while serving: RuntimeError: no such kernel",
    )
    assert caplog.text.count("'auto' runs eagerly") == 1
