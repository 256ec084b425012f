"""Trains a router on examples, tests it, and writes its folder."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from tqdm import tqdm

from app.config import RouterConfig
from app.encoders.micro_batches import FloatArray
from app.encoders.models.checkpoint import load_pretrained
from app.encoders.models.files import load_errors
from app.encoders.models.sentence_encoder import SentenceEncoder
from app.encoders.router import storage
from app.encoders.router.dataset import RouterDataset
from app.encoders.router.examples import LabelledText
from app.encoders.router.fitting import fit_head
from app.encoders.router.heads import TrainedHead
from app.encoders.router.served_heads import mix_out_of_scope
from app.encoders.training.calibration import Predictions, best_temperature
from app.encoders.training.distance import fit_distance_score, label_centroids, text_distances
from app.encoders.training.evaluation import Comparison, Evaluation, evaluate
from app.encoders.training.fine_tuning import FineTuningArgs, fine_tune, freeze, mixed_precision
from app.encoders.training.report import TrainingReport
from app.encoders.training.seen_texts import read_seen, text_hash, write_seen
from app.errors import LoadError
from app.kernels.devices import pick_device
from app.sources import fetch

NUM_FOLDS = 5
CALIBRATION_SIZE = 500  # with more examples than this in a fold, fine-tuning holds out less, down to a tenth


@dataclass(frozen=True)
class TrainingArgs:
    """The settings of a training run."""

    reject_rate: float  # the share of correct decisions that may be rejected
    fine_tuning: FineTuningArgs | None = None
    bf16: bool = False


@dataclass(frozen=True)
class EvaluationArgs:
    """The examples to test a new router on, and the router to compare it with."""

    examples: list[LabelledText]
    baseline: Path | None = None
    tolerance: float | None = None  # the share by which a metric may fall, or None for no limit


class HeldOutScores(NamedTuple):
    """The scores of held-out examples, each from an encoder and a head that were not trained on it."""

    examples: list[LabelledText]
    targets: torch.Tensor
    logits: torch.Tensor
    distances: FloatArray


class RegressionError(Exception):
    """The new router is worse than the baseline, so it was not saved."""

    def __init__(self, report: TrainingReport, regressions: list[str]) -> None:
        super().__init__(" ".join(regressions))
        self.report = report


def train_router(
    examples: list[LabelledText],
    config: RouterConfig,
    out: Path,
    args: TrainingArgs,
    test: EvaluationArgs | None = None,
) -> TrainingReport:
    """Train a router on the encoder that `config` names. It replaces `out` only if it passes the test."""
    with storage.staging_folder(out) as staging:
        # The baseline is scored first, so that a damaged one does not waste a training run.
        baseline = (
            evaluate(test.baseline, test.examples, config, "Testing the baseline")
            if test and test.baseline
            else None
        )
        report = _train(sorted(set(examples)), config, staging, args)
        if test:
            comparison = Comparison(evaluate(staging, test.examples, config, "Testing"), baseline)
            report = replace(report, test=comparison)
            if test.tolerance is not None and (regressions := comparison.regressions(test.tolerance)):
                raise RegressionError(report, regressions)
        report.write(staging)
    return report


def _train(
    examples: list[LabelledText], config: RouterConfig, folder: Path, args: TrainingArgs
) -> TrainingReport:
    """Train on examples that are sorted and distinct, as a dataset's are, and save the router in `folder`."""
    source = storage.encoder_folder(fetch(config.source, config.revision))
    with load_errors(source):
        encoder = SentenceEncoder.load(source, pick_device(config), torch.float32, config.trust_remote_code)
    data = RouterDataset.from_examples(examples, encoder, config)
    hashes, seen = list(map(text_hash, examples)), read_seen(source)
    is_new = torch.tensor([each not in seen for each in hashes])
    count = min(max(len(examples) // CALIBRATION_SIZE, NUM_FOLDS), 10) if args.fine_tuning else NUM_FOLDS
    if not (folds := data.folds(count)):
        raise LoadError("Every label has only one example, so none can be held out. Add more.")
    if not (folds := [fold & is_new for fold in folds if (fold & is_new).any()]):
        raise LoadError(
            f"The encoder of {config.source} was fine-tuned on all these examples, so none can be held out. "
            "Train from the original encoder, or add new examples."
        )

    if args.fine_tuning:  # it is too slow to repeat for each fold
        folds = [max(folds, key=lambda fold: int(fold.sum()))]
        seen.update(compress(hashes, ~folds[0]))
        training = data.subset(~folds[0])
        freeze(encoder, args.fine_tuning.layers)  # here too, so that a wrong number fails at once
        first_head = fit_head(training, _embed(encoder, training, args.bf16))
        fine_tune(encoder, first_head, training, args.fine_tuning, args.bf16)

    embeddings = _embed(encoder, data, args.bf16)
    scores = _cross_validate(examples, data, embeddings, folds)
    head = fit_head(data, embeddings)
    held_out = _calibrate(head, label_centroids(data, embeddings), scores, args.reject_rate)

    _save_encoder(encoder, source, config, folder / storage.ENCODER)
    write_seen(folder / storage.ENCODER, seen)
    storage.write_head(folder, head, held_out.threshold, config.source, fine_tuned=bool(args.fine_tuning))
    return TrainingReport(data, held_out, uses_distance=head.centroids is not None)


def _embed(encoder: SentenceEncoder, data: RouterDataset, bf16: bool) -> torch.Tensor:
    with mixed_precision(encoder, bf16):
        return data.embed(encoder, partial(tqdm, desc="Encoding", unit="pass"))


def _cross_validate(
    examples: list[LabelledText], data: RouterDataset, embeddings: torch.Tensor, folds: list[torch.Tensor]
) -> HeldOutScores:
    logits, distances = [], []
    for fold in tqdm(folds, "Fitting heads", unit="fold"):
        training = data.subset(~fold), embeddings[~fold]
        logits.append(fit_head(*training)(embeddings[fold], data.features[fold]).detach())
        distances.append(text_distances(embeddings[fold], label_centroids(*training)))
    indices = torch.cat([fold.nonzero()[:, 0] for fold in folds])
    held_out = [examples[index] for index in indices.tolist()]
    return HeldOutScores(held_out, data.targets[indices], torch.cat(logits), np.concatenate(distances))


def _calibrate(
    head: TrainedHead, centroids: torch.Tensor, scores: HeldOutScores, reject_rate: float
) -> Evaluation:
    """Set the head's temperature and distance score, and return the held-out results with their threshold.

    The distance score may use half of `reject_rate`, and the threshold gets what the score has left.
    """
    head.temperature.fill_(best_temperature(scores.logits, scores.targets))
    probabilities = (scores.logits / head.temperature).softmax(dim=1).numpy()
    truth = [example.label for example in scores.examples]
    predictions = Predictions.from_probabilities(probabilities, truth, head.labels)
    if score := fit_distance_score(scores.distances, probabilities, truth, head.labels, reject_rate / 2):
        head.add_distance_score(centroids, score.weight, score.bias)
        num_correct = predictions.correct.sum()
        probabilities = mix_out_of_scope(probabilities, score(scores.distances), head.labels)
        predictions = Predictions.from_probabilities(probabilities, truth, head.labels)
        reject_rate = max(0, reject_rate - (1 - predictions.correct.sum() / num_correct))
    return Evaluation(scores.examples, predictions, predictions.threshold(reject_rate))


def _save_encoder(encoder: SentenceEncoder, source: Path, config: RouterConfig, folder: Path) -> None:
    """Save the source model through sentence-transformers, with its pooling and prompts but our weights."""
    model = load_pretrained(
        SentenceTransformer, source, torch.device("cpu"), torch.float32, config.trust_remote_code
    )
    model[0].load_state_dict(encoder.first.state_dict())
    model.save(str(folder), create_model_card=False)
