"""The metrics of classifiers and of retrieval, against scikit-learn's."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score, ndcg_score

from app.cli.evaluation.classification import read_labelled, score_classifier
from app.cli.evaluation.encoders import EncoderScores, find_regressions
from app.cli.evaluation.retrieval import Judgments, choose_candidates, score_retriever


def client_of(kind, predict):
    """A model whose `/predict` gives `predict(*texts)` for each input."""

    def post(path, body):
        return [predict(*texts) for texts in body["inputs"]]

    return SimpleNamespace(name="it", kind=kind, fingerprint="abc", post=post)


def test_accuracy_f1_and_confusions(tmp_path):
    truth, guesses = "aaaabbbc", "abbabbda"
    rows = [f"{index};{label.upper()}" for index, label in enumerate(truth)]
    (file := tmp_path / "rows.csv").write_text("\r\n".join(["Sentence;Label", *rows]), "utf-8-sig")

    def predict(text):
        return [{"label": label} for label in sorted("abcd", key=lambda each: each != guesses[int(text)])]

    scores = score_classifier(client_of("classifier", predict), read_labelled(file, None, None, None))
    expected = accuracy_score([*truth], [*guesses]), f1_score([*truth], [*guesses], average="macro")
    assert list(scores.metrics.values()) == pytest.approx([100 * each for each in expected])
    assert scores.details["confusions"][0] == {"expected": "a", "predicted": "b", "count": 2}


def test_recall_and_ndcg():
    random = np.random.default_rng(0)
    is_relevant = random.random((6, 30)) < np.linspace(0.2, 0.6, 6)[:, None]
    logits = random.normal(is_relevant)
    queries = {
        str(query): Judgments(*({str(each) for each in np.flatnonzero(part)} for part in (row, ~row)))
        for query, row in enumerate(is_relevant)
    }
    client = client_of("reranker", lambda query, document: [{"score": logits[int(query), int(document)]}])
    metrics = score_retriever(client, queries, choose_candidates(queries, has_reranker=True)).metrics

    hits = np.take_along_axis(is_relevant, (-logits).argsort()[:, :10], axis=1)
    assert metrics["recall@10"] == pytest.approx(100 * np.mean(hits.sum(axis=1) / is_relevant.sum(axis=1)))
    assert metrics["ndcg@10"] == pytest.approx(100 * ndcg_score(is_relevant, logits, k=10))


def test_a_regression_is_a_fall_beyond_the_tolerance():
    old = EncoderScores("old", None, {"recall@1": 50, "ndcg@10": 80})
    new = EncoderScores("new", None, {"recall@1": 48, "ndcg@10": 79.9})
    [regression] = find_regressions([old, new], {"recall": 2})
    assert regression == "new has a worse ndcg@10 than old: 79.90% against 80.00%."
