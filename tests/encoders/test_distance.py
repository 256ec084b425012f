"""The fit of the distance score, on made-up distances and probabilities."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from app.encoders.router.served_heads import mix_out_of_scope
from app.encoders.training.distance import fit_distance_score

LABELS = ("", "a", "b")


def held_out(num_out_of_scope, mean=0.6):
    """The head calls every row "a", so only the distance tells which are out of scope."""
    random = np.random.default_rng(0)
    distances = np.float32([*random.normal(0.3, 0.1, 1000), *random.normal(mean, 0.1, num_out_of_scope)])
    probabilities = np.tile(np.float32([0.05, 0.9, 0.05]), (len(distances), 1))
    return distances, probabilities, ["a"] * 1000 + [""] * num_out_of_scope, LABELS


def test_the_score_is_a_logistic_regression_on_the_distance():
    distances, _, truth, _ = rows = held_out(100)
    z_scores = ((distances - distances.mean()) / distances.std())[:, None]
    oracle = LogisticRegression(tol=1e-8).fit(z_scores, np.array(truth) == "")
    score = fit_distance_score(*rows, reject_rate=0.5)
    np.testing.assert_allclose(score(distances), oracle.decision_function(z_scores), atol=0.02)


@pytest.mark.parametrize(("reject_rate", "overturned"), [(0, 0), (0.0105, 10)])
def test_it_overturns_no_more_correct_decisions_than_it_may(reject_rate, overturned):
    distances, probabilities, _, _ = rows = held_out(1000)
    mixed = mix_out_of_scope(probabilities, fit_distance_score(*rows, reject_rate)(distances), LABELS)
    rejected = mixed.argmax(axis=1) == 0
    assert rejected[:1000].sum() == overturned
    assert rejected[1000:].mean() > 0.3
    np.testing.assert_allclose(mixed.sum(axis=1), 1, atol=1e-6)


def test_there_is_no_score_without_evidence_for_it():
    assert fit_distance_score(*held_out(9), reject_rate=0.01) is None
    assert fit_distance_score(*held_out(100, mean=0.2), reject_rate=0.01) is None
