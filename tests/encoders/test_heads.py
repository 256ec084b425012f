from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from app.encoders.router.turns import Context, Turn
from app.encoders.training.calibration import Decisions, best_temperature
from app.encoders.training.dataset import Dataset
from app.encoders.training.fitting import INVERSE_PENALTY, fit_head


def dataset(targets):
    turns = [Turn([[1]], ())] * len(targets)
    return Dataset(tuple("abc"), SimpleNamespace(context=Context()), turns, torch.tensor(targets))


def test_without_context_the_head_is_balanced_logistic_regression():
    data = dataset([0] * 20 + [1] * 7 + [2] * 3)
    vectors = torch.randn(30, 1, 8, generator=torch.Generator().manual_seed(0))
    head = fit_head(data, vectors)
    inputs = head.inputs(vectors, data.features).double().numpy()
    oracle = LogisticRegression(C=INVERSE_PENALTY, class_weight="balanced", tol=1e-8).fit(
        inputs, data.targets
    )
    ours = head.probabilities(vectors.numpy(), data.features.numpy())
    np.testing.assert_allclose(ours, oracle.predict_proba(inputs), atol=5e-3)


def test_folds_share_out_each_label_and_keep_a_lone_row():
    data = dataset([0] * 10 + [1] + [2] * 5)
    folds = data.folds(5)
    assert [data.targets[fold].tolist() for fold in folds] == [[0, 0, 2]] * 5
    assert sum(folds).tolist() == [1] * 10 + [0] + [1] * 5


def test_the_temperature_undoes_overconfidence():
    random = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(5000, 4, generator=random)
    targets = logits.softmax(dim=1).multinomial(1, generator=random)[:, 0]
    assert best_temperature(3 * logits, targets) == pytest.approx(3, rel=0.1)


def test_a_rejected_row_counts_as_wrong():
    truth, chosen = ["a", "a", "a", "b", "b", "", ""], ["a", "a", "a", "a", "", "b", "b"]
    decisions = Decisions(np.array(truth), np.array(chosen), np.float32([0.25, 0.75, 1, 1, 1, 0.5, 1]))
    assert (decisions.threshold(give_up=0.1), decisions.threshold(give_up=0.5)) == (0.25, 0.75)
    assert (decisions.accuracy(0.25), decisions.accuracy(0.75)) == (3 / 5, 2 / 5)
    assert (decisions.rejection_rate(0.75), decisions.out_of_scope_recall(0.75)) == (2 / 5, 1 / 2)
    assert decisions.confusions(1) == [(("", "b"), 2)]
