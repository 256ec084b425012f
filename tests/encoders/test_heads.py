from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from app.encoders.router.dataset import RouterDataset
from app.encoders.router.fitting import INVERSE_PENALTY, fit_head
from app.encoders.router.inputs import RouterInput, RouterInputSpec
from app.encoders.training.calibration import Predictions, best_temperature


def dataset(targets):
    inputs = [RouterInput([[1]], ())] * len(targets)
    return RouterDataset(tuple("abc"), SimpleNamespace(spec=RouterInputSpec()), inputs, torch.tensor(targets))


def test_with_text_alone_the_head_is_balanced_logistic_regression():
    data = dataset([0] * 20 + [1] * 7 + [2] * 3)
    vectors = torch.randn(30, 1, 8, generator=torch.Generator().manual_seed(0))
    head = fit_head(data, vectors)
    inputs = head.preprocess(vectors, data.features).double().numpy()
    oracle = LogisticRegression(C=INVERSE_PENALTY, class_weight="balanced", tol=1e-8).fit(
        inputs, data.targets
    )
    ours = head.for_serving().probabilities(vectors.numpy(), data.features.numpy())
    np.testing.assert_allclose(ours, oracle.predict_proba(inputs), atol=5e-3)


def test_folds_are_stratified_and_never_hold_out_a_labels_only_example():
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
    truth, predicted = ["a", "a", "a", "b", "b", "", ""], ["a", "a", "a", "a", "", "b", "b"]
    predictions = Predictions(np.array(truth), np.array(predicted), np.float32([0.25, 0.75, 1, 1, 1, 0.5, 1]))
    assert (predictions.threshold(reject_rate=0.1), predictions.threshold(reject_rate=0.5)) == (0.25, 0.75)
    assert (predictions.accuracy(0.25), predictions.accuracy(0.75)) == (3 / 5, 2 / 5)
    assert (predictions.rejection_rate(0.75), predictions.out_of_scope_recall(0.75)) == (2 / 5, 1 / 2)
    assert predictions.confusions(1) == [(("", "b"), 2)]
