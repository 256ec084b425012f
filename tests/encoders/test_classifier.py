import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, pipeline

from app.config import RouterConfig
from app.encoders import classifier
from app.encoders.classifier import Classifier
from app.encoders.router import onnx_graph, runners, runtimes
from app.errors import ContextLengthExceeded, InvalidRequest, LoadError, ModelFault, ModelIdentityMismatch
from app.messages import ClassifyRequest, Target

ROUTES = Path(__file__).parents[2] / "demos" / "routes.csv"
TEXTS = ["Fine.", "Not what I hoped for, though the second half has its moments and the music is lovely."]


def load(folder, **options):
    return Classifier("auto", RouterConfig(source=str(folder), device="cpu", **options), folder, threads=1)


def classify(router, texts, **options):
    return router.classify(ClassifyRequest(Target("auto"), texts, **options))


def decisions(router, texts):
    result = classify(router, texts)
    return [result.labels[index] for index in result.probs.argmax(axis=1)]


def reference(folder, texts):
    results = pipeline("text-classification", str(folder), device="cpu", top_k=None)(texts)
    return [[entry["score"] for entry in sorted(row, key=lambda entry: entry["label"])] for row in results]


@pytest.fixture(scope="module")
def demo(minilm):
    return load(minilm, examples=str(ROUTES))


@pytest.fixture
def checkpoint(tiny):
    return tiny(auto=AutoModelForSequenceClassification, num_labels=3)


@pytest.fixture
def small(checkpoint):
    return load(checkpoint, buckets=[16, 32, 64])


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "onnx"


def refuse_to_export(*_):
    raise RuntimeError("unsupported operator")


@pytest.mark.slow
def test_onnx_equals_transformers_in_every_bucket(sst2):
    sentiment = load(sst2, buckets=[16, 32, 64])
    words = ("so so plot with a good cast and a bad end " * 6).split()
    texts = [" ".join(words[: tokens - 2]) for tokens in (64, 3, 16, 17, 32, 33)]
    assert (sentiment.info.runtime, sentiment.info.warnings) == ("onnx", ())
    assert sentiment.info.labels == ("NEGATIVE", "POSITIVE")
    expected = reference(sst2, texts)
    np.testing.assert_allclose(classify(sentiment, texts).probs, expected, atol=1e-4)
    with ThreadPoolExecutor() as callers:
        alone = callers.map(lambda text: classify(sentiment, [text]).probs[0], texts)
    np.testing.assert_allclose(list(alone), expected, atol=1e-4)


@pytest.mark.slow
def test_fitted_onnx_equals_eager_in_every_bucket(demo, minilm):
    eager = load(minilm, examples=str(ROUTES), runtime="eager")
    texts = ["count the orders " * repeats for repeats in (1, 8, 16, 32, 64)]
    assert (demo.info.runtime, eager.info.runtime) == ("onnx", "eager")
    assert demo.info.fingerprint == eager.info.fingerprint
    np.testing.assert_allclose(classify(demo, texts).probs, classify(eager, texts).probs, atol=1e-4)


def test_only_warmed_shapes_reach_the_model(checkpoint, monkeypatch):
    widths = []
    run = runners.OnnxRunner.__call__

    def recorded(self, batch):
        widths.append(batch.ids.shape[1])
        return run(self, batch)

    monkeypatch.setattr(runners.OnnxRunner, "__call__", recorded)
    router = load(checkpoint, buckets=[512, 8, 32, 256])
    assert set(widths) == {8, 32, 100}
    widths.clear()
    for words in (1, 6, 7, 98):
        classify(router, ["word " * words])
    assert widths == [8, 8, 32, 100]


@pytest.mark.slow
def test_the_demo_routes(demo):
    expected = {
        "Which customers spent more than 500 dollars last month?": "database",
        "Top 5 products by revenue": "database",
        "Table for two tomorrow at 8, name is Miller": "extraction",
        "How many moons does Jupiter have?": "general",
        "Write a haiku about cats": "general",
        "def foo(x): why does this fail": "general",
    }
    assert decisions(demo, list(expected)) == list(expected.values())


def test_examples_decide_the_labels_and_the_fingerprint(minilm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = ["Will it rain?,weather", "Is it sunny?,weather", "Play some jazz,music", "asdf qwer,", "zzz xx,"]

    def fitted(rows):
        Path("routes.csv").write_text("\n".join(["text,label", *rows]))
        return load(minilm, examples="routes.csv", runtime="eager", buckets=[32])

    router, replica, other = fitted(rows), fitted(rows[::-1]), fitted(rows[1:])
    assert decisions(router, ["Is snow coming?", "Play some rock", "qwer zzz"]) == ["weather", "music", ""]
    np.testing.assert_array_equal(classify(router, TEXTS).probs, classify(replica, TEXTS).probs)
    assert router.info.fingerprint == replica.info.fingerprint != other.info.fingerprint


def test_multi_label_checkpoints_score_each_label_alone(tiny):
    folder = tiny(auto=AutoModelForSequenceClassification, problem_type="multi_label_classification")
    probs = classify(load(folder, runtime="eager"), TEXTS).probs
    np.testing.assert_allclose(probs, reference(folder, TEXTS), atol=1e-5)


@pytest.mark.parametrize("filler", [100, 5_000_000])
def test_long_text_is_refused_or_keeps_both_ends(checkpoint, filler):
    router = load(checkpoint, runtime="eager", buckets=[8])
    text = "one two three " + "and " * filler + "four five six"
    with pytest.raises(ContextLengthExceeded, match=r"Input 1 has \d+ .* at most 8 tokens"):
        classify(router, ["short", text])
    expected = classify(router, ["one two three four five six"]).probs
    np.testing.assert_array_equal(classify(router, [text], truncate=True).probs, expected)


def test_bad_requests(small):
    for target in (Target("other"), Target("auto", "stale")):
        with pytest.raises(ModelIdentityMismatch):
            small.classify(ClassifyRequest(target, TEXTS))
    with pytest.raises(InvalidRequest, match="no text"):
        classify(small, [])


def test_a_router_of_text_alone_ignores_history_and_refuses_features(small):
    assert (small.info.uses_history, small.info.features) == (False, 0)
    ignored = classify(small, TEXTS, history="Awful.")
    np.testing.assert_array_equal(ignored.probs, classify(small, TEXTS).probs)
    with pytest.raises(InvalidRequest, match="takes no features"):
        classify(small, TEXTS, features=(1.0,))


def test_requests_share_passes_and_fail_alone(small, monkeypatch):
    batches = [["Fine.", TEXTS[1]], [], ["Dull."]]
    expected = [classify(small, texts).probs for texts in batches if texts]
    shapes, run = [], runners.OnnxRunner.__call__
    monkeypatch.setattr(
        runners.OnnxRunner,
        "__call__",
        lambda self, batch: shapes.append(batch.ids.shape) or run(self, batch),
    )
    first, empty, last = small.encode([ClassifyRequest(Target("auto"), texts) for texts in batches])
    assert shapes == [(2, 16), (1, 32)]
    assert isinstance(empty, InvalidRequest)
    np.testing.assert_allclose([*first.probs, *last.probs], np.concatenate(expected), atol=1e-5)


def test_nan_is_an_error(checkpoint):
    model = AutoModelForSequenceClassification.from_pretrained(checkpoint)
    model.classifier.bias.data = torch.full((3,), torch.nan)
    model.save_pretrained(checkpoint)
    with pytest.raises(ModelFault, match="input 0"):
        classify(load(checkpoint, runtime="eager"), TEXTS)


def test_a_failed_export_serves_the_same_weights_eagerly(checkpoint, cache, monkeypatch):
    monkeypatch.setattr(onnx_graph, "_export", refuse_to_export)
    router = load(checkpoint, runtime="onnx")
    assert router.info.runtime == "eager"
    assert "unsupported operator" in router.info.warnings[0]
    np.testing.assert_allclose(classify(router, TEXTS).probs, reference(checkpoint, TEXTS), atol=1e-5)
    assert not list(cache.iterdir())


def test_an_export_that_is_wrong_in_one_bucket_is_not_served(checkpoint, cache, monkeypatch):
    run = runners.OnnxRunner.__call__
    monkeypatch.setattr(
        runners.OnnxRunner,
        "__call__",
        lambda self, batch: run(self, batch) + (batch.ids.shape[1] == 64),
    )
    router = load(checkpoint)
    assert router.info.runtime == "eager"
    assert "differs from the eager model by 1 at 64 tokens" in router.info.warnings[0]
    assert not list(cache.iterdir())


def test_the_export_is_cached_by_content(checkpoint, tiny, cache, monkeypatch):
    load(checkpoint)
    monkeypatch.setattr(onnx_graph, "_export", refuse_to_export)
    assert load(checkpoint.rename(checkpoint.with_name("moved"))).info.runtime == "onnx"
    assert load(tiny(auto=AutoModelForSequenceClassification, num_labels=3, seed=1)).info.runtime == "eager"


@pytest.mark.slow
def test_a_damaged_cache_is_repaired(checkpoint, cache):
    load(checkpoint)
    [graph] = cache.glob("*/model.onnx")
    whole = graph.read_bytes()
    graph.write_bytes(whole[:1000])
    assert load(checkpoint).info.runtime == "onnx"
    assert graph.stat().st_size == len(whole)


@pytest.mark.slow
def test_the_torch_model_is_freed_once_onnx_serves(checkpoint, cache, monkeypatch):
    weights = []

    def watched(encoder, *arguments):
        weights.extend(map(weakref.ref, encoder.parameters()))
        return onnx_graph.load_graph(encoder, *arguments)

    monkeypatch.setattr(runtimes, "load_graph", watched)
    monkeypatch.setattr(classifier, "gc", gc)
    router = load(checkpoint)
    assert router.info.runtime == "onnx"
    assert {weight() is None for weight in weights} == {True}


def test_load_errors_give_the_cause(checkpoint, minilm):
    with pytest.raises(LoadError, match=r"no classification head.*`examples`"):
        load(minilm)
    with pytest.raises(LoadError, match=r"'LABEL_9', which is no label.*'LABEL_0', 'LABEL_1', 'LABEL_2'"):
        load(checkpoint, routes={"LABEL_9": "sql"}, default="chat")


@pytest.mark.parametrize(
    ("runtime", "device", "cause"),
    [
        ("onnx", "cuda", "`runtime: onnx` needs `device: cpu`"),
        ("compiled", "cpu", "needs `device: cuda`, not cpu"),
    ],
)
def test_a_runtime_that_the_device_cannot_do_is_refused(tmp_path, monkeypatch, runtime, device, cause):
    monkeypatch.setattr(runtimes, "pick_device", lambda _: torch.device(device))
    with pytest.raises(LoadError, match=cause):
        Classifier(
            "auto", RouterConfig(source="unread", runtime=runtime, dtype="float32"), tmp_path, threads=1
        )


def test_a_checkpoint_saved_without_its_head_is_refused(checkpoint, tiny):
    (tiny(seed=1) / "model.safetensors").replace(checkpoint / "model.safetensors")
    with pytest.raises(LoadError, match=r"lacks .*classifier\.bias"):
        load(checkpoint)
