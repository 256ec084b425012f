"""Scores routers on labelled examples, and compares a new router with a baseline."""

import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from app.config import RouterConfig
from app.encoders.classifier import Classifier
from app.encoders.router.examples import LabelledText
from app.encoders.training.calibration import Predictions
from app.encoders.training.example_files import canonical_label
from app.errors import RoundhouseError
from app.messages import ClassifyRequest, Target

ACCURACY, REJECTED, RECALL = "In-scope accuracy", "In-scope rejected", "Out-of-scope recall"
METRICS: dict[str, Callable[[Predictions, float], float | None]] = {
    ACCURACY: Predictions.accuracy,
    REJECTED: Predictions.rejection_rate,
    RECALL: Predictions.out_of_scope_recall,
}
BATCH_SIZE = 256
ROUNDING = 1e-9  # so that a fall of exactly the tolerance passes


class Outcome(NamedTuple):
    """A router's decision for one example."""

    example: LabelledText
    predicted: str
    confidence: float
    rejected: bool


class Evaluation(NamedTuple):
    """A router's predictions for examples, with the threshold that it is served at."""

    examples: list[LabelledText]
    predictions: Predictions
    threshold: float

    @property
    def wrong(self) -> NDArray[np.bool_]:
        return self.predictions.wrong(self.threshold)

    def metric(self, name: str) -> float | None:
        return METRICS[name](self.predictions, self.threshold)

    def mistakes(self, among: NDArray[np.bool_] | bool = True) -> list[Outcome]:
        """Return the wrong decisions, most confident first. Those are the likeliest to be mislabelled."""
        predicted, confidence = self.predictions.predicted, self.predictions.confidence
        rejected = self.predictions.rejected(self.threshold)
        outcomes = [
            Outcome(
                self.examples[index], str(predicted[index]), float(confidence[index]), bool(rejected[index])
            )
            for index in np.flatnonzero(self.wrong & among)
        ]
        return sorted(outcomes, key=lambda outcome: -outcome.confidence)


class Comparison(NamedTuple):
    """The evaluations of a new router and of its baseline, if it has one, on the same examples."""

    new: Evaluation
    baseline: Evaluation | None

    def new_mistakes(self) -> list[Outcome]:
        return self.new.mistakes(among=~self.baseline.wrong) if self.baseline else []

    def num_fixed(self) -> int:
        return int((self.baseline.wrong & ~self.new.wrong).sum()) if self.baseline else 0

    def regressions(self, tolerance: float) -> list[str]:
        """Return a sentence for each of accuracy and recall that has fallen by more than `tolerance`."""
        found = []
        for name in (ACCURACY, RECALL):
            before, after = self.baseline.metric(name) if self.baseline else None, self.new.metric(name)
            if before is not None and after is not None and before - after > tolerance + ROUNDING:
                found.append(f"{name} fell from {before:.2%} to {after:.2%}.")
        return found


def evaluate(
    folder: Path, examples: list[LabelledText], config: RouterConfig, description: str
) -> Evaluation:
    """Load a trained router as a replica would, in float32 on the device of `config`, and score it."""
    config = config.model_copy(update={"runtime": "eager", "dtype": "float32", "arithmetic": "exact"})
    with threadpool_limits():  # it restores the limits that a replica sets, which would slow training down
        router = Classifier("router", config, folder, torch.get_num_threads())
    info = router.info
    # A router that was trained with other features, or with none, uses its defaults.
    requests = [
        ClassifyRequest(
            Target("router"), [text], True, history, features if len(features) == info.features else ()
        )
        for text, _, history, features in examples
    ]
    probabilities = []
    for start in tqdm(range(0, len(requests), BATCH_SIZE), description, unit="batch"):
        for result in router.encode(requests[start : start + BATCH_SIZE]):
            if isinstance(result, RoundhouseError):
                raise result
            probabilities.append(result.probs[0])
    truth = [example.label for example in examples]
    # A baseline may have been trained on another Unicode form of a label, or with `out_of_scope` as a label.
    spellings = {unicodedata.normalize("NFC", label): label for label in truth}
    labels = [
        spellings.get(unicodedata.normalize("NFC", label), canonical_label(label)) for label in info.labels
    ]
    predictions = Predictions.from_probabilities(np.stack(probabilities), truth, labels)
    return Evaluation(examples, predictions, info.min_confidence or 0)
