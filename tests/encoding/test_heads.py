import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from app.encoding.heads import INVERSE_PENALTY, fit_head
from app.encoding.sentence_encoder import unit


@pytest.mark.parametrize("labels", ["ab", "abc"])
def test_a_fitted_head_gives_scikit_learns_probabilities(labels):
    vectors, given = np.random.default_rng(0).normal(size=(30, 8)).astype("f"), list(labels * 15)[:30]
    oracle = LogisticRegression(C=INVERSE_PENALTY, tol=1e-6).fit(unit(vectors).astype(float), given)
    ours = fit_head(vectors, given).probabilities(vectors)
    np.testing.assert_allclose(ours, oracle.predict_proba(unit(vectors)), atol=1e-4)
