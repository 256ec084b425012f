import numpy as np
import pytest
from sentence_transformers import CrossEncoder
from transformers import AutoModelForSequenceClassification

from app.config import RerankerConfig
from app.encoders.models.tokenizer import PairTokenizer, copy_backend
from app.encoders.reranker import Reranker
from app.errors import ContextLengthExceeded, InvalidRequest, LoadError, ModelIdentityMismatch
from app.messages import RerankRequest, Target
from app.sources import fetch
from tests.encoders.embedding import FAMILIES, TEXTS

QUERY = "Where are locomotives kept?"


def load(folder, **options):
    config = RerankerConfig(source=str(folder), device="cpu", **{"arithmetic": "exact"} | options)
    return Reranker("rerank", config, folder, threads=1)


def ask(documents, query=QUERY, **options):
    return RerankRequest(Target("rerank"), query, documents, **options)


def predict(oracle, request):
    return oracle.predict([(request.query, document) for document in request.documents])


@pytest.fixture(scope="module")
def marco():
    return fetch("cross-encoder/ms-marco-MiniLM-L6-v2")


@pytest.fixture(scope="module")
def reranker(marco):
    return load(marco, max_inputs=10, max_length=128)


@pytest.fixture(scope="module")
def oracle(marco):
    return CrossEncoder(str(marco), device="cpu", local_files_only=True, max_length=128)


def test_scores_match_cross_encoder(reranker, oracle):
    requests = [ask(TEXTS), ask(TEXTS[:3], query=""), ask(["cat", "dog " * 200], "cat", truncate=True)]
    outcomes = reranker.encode(requests)
    for request, outcome in zip(requests, outcomes, strict=True):
        np.testing.assert_allclose(outcome.scores, predict(oracle, request), atol=1e-4)
    assert [outcome.truncated for outcome in outcomes] == [0, 0, 1]
    assert (outcomes[2].tokens, outcomes[2].scores.dtype) == (5 + 128, np.float32)
    assert reranker.info.runtime == "packed"


@pytest.mark.parametrize("max_length", [12, 13])
def test_pairs_are_cut_as_the_tokenizer_cuts_them(oracle, max_length):
    tokenizer = PairTokenizer(copy_backend(oracle.tokenizer), max_length)
    texts = [" ".join("abcdefghijklmnop"[:length]) for length in range(17)]
    for query in texts:
        expected = oracle.tokenizer([query] * len(texts), texts, truncation=True, max_length=max_length)
        pairs = tokenizer.encode([(query, text) for text in texts], truncate=True)
        assert [pair.ids for pair in pairs] == expected.input_ids
        assert [pair.type_ids for pair in pairs] == expected.token_type_ids


@pytest.mark.parametrize(
    ("architecture", "options", "runtime"),
    [
        *((name, options, "packed") for name, options in FAMILIES.items()),
        ("albert", {}, "padded"),
    ],
    ids=str,
)
def test_other_architectures_with_the_default_sigmoid(tiny, architecture, options, runtime):
    folder = tiny(architecture, AutoModelForSequenceClassification, num_labels=1, **options)
    reranker, request = load(folder), ask(TEXTS[:5])
    expected = predict(CrossEncoder(str(folder), device="cpu", local_files_only=True), request)
    np.testing.assert_allclose(reranker.encode([request])[0].scores, expected, atol=1e-4)
    assert reranker.info.runtime == runtime


@pytest.mark.parametrize(
    ("bad", "kind", "message"),
    [
        (ask(["ok", "word " * 125], "a"), ContextLengthExceeded, "document 1 have 129 tokens"),
        (ask(["ok"], "x" * 10_000_000), ContextLengthExceeded, "The query has 10000000 characters"),
        (ask(["ok", "\ud83d"]), InvalidRequest, "Document 1 is not valid Unicode"),
        (ask([]), InvalidRequest, "1 to 10 documents, not 0"),
        (ask(["a"] * 11), InvalidRequest, "1 to 10 documents, not 11"),
        (RerankRequest(Target("other"), "a", ["b"]), ModelIdentityMismatch, "not 'other'"),
        (RerankRequest(Target("rerank", "stale"), "a", ["b"]), ModelIdentityMismatch, "requested stale"),
    ],
)
def test_a_bad_request_fails_alone(reranker, oracle, bad, kind, message):
    error, healthy = reranker.encode([bad, ask(["a shed"])])
    assert type(error) is kind
    assert message in error.message
    np.testing.assert_allclose(healthy.scores, predict(oracle, ask(["a shed"])), atol=1e-4)


def test_only_a_model_with_one_trained_score_reranks(tiny):
    with pytest.raises(LoadError, match="no scoring head"):
        load(tiny())
    [error] = load(tiny(auto=AutoModelForSequenceClassification, seed=1, num_labels=3)).encode([ask(["a"])])
    assert (type(error), "gives 3 scores" in error.message) == (InvalidRequest, True)


def test_a_request_may_lower_the_limits_or_cut_on_the_left(reranker, oracle):
    document = "one two three four five six seven eight"
    lowered = [
        ask([document], "sheds", max_document_tokens=3),
        ask([document], "sheds", truncate=True, max_tokens=7),
        ask([document], "sheds", truncate=True, max_tokens=7, truncate_left=True),
    ]
    kept = ["one two three", "one two three", "six seven eight"]
    scores = [outcome.scores[0] for outcome in reranker.encode(lowered)]
    np.testing.assert_allclose(scores, predict(oracle, ask(kept, "sheds")), atol=1e-4)
