"""Trains a router on examples, tests it, and writes its folder."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from tqdm import tqdm

from app.config import RouterConfig
from app.encoders.micro_batches import FloatArray
from app.encoders.models.checkpoint import load_pretrained
from app.encoders.models.files import load_errors
from app.encoders.models.sentence_encoder import SentenceEncoder
from app.encoders.native.model import find_family
from app.encoders.native.saved_modules import SavedModules
from app.encoders.router import storage
from app.encoders.router.dataset import RouterDataset
from app.encoders.router.examples import LabelledText
from app.encoders.router.fitting import fit_head
from app.encoders.router.heads import TrainedHead
from app.encoders.router.served_heads import mix_out_of_scope
from app.encoders.training.calibration import Predictions, best_temperature
from app.encoders.training.distance import fit_distance_score, label_centroids, text_distances
from app.encoders.training.evaluation import Comparison, Evaluation, evaluate
from app.encoders.training.fine_tuning import (
    FineTuningArgs,
    add_lora,
    choose_layers,
    fine_tune,
    freeze,
    frozen_layers,
    has_bfloat16,
    mixed_precision,
)
from app.encoders.training.frozen_layers import remembering
from app.encoders.training.report import TrainingReport
from app.encoders.training.seen_texts import read_seen, text_hash, write_seen
from app.errors import LoadError
from app.kernels.devices import pick_device
from app.sources import fetch, is_local, resolve_revision
from app.sources.encoder_adapters import encoder_folder, is_only_adapter

NUM_FOLDS = 5
CALIBRATION_SIZE = 500  # with more examples than this in a fold, fine-tuning holds out less, down to a tenth


@dataclass(frozen=True)
class TrainingArgs:
    """The settings of a training run."""

    reject_rate: float  # the share of correct decisions that may be rejected
    fine_tuning: FineTuningArgs | None = None
    bf16: bool | None = None  # None: when fine-tuning on hardware that has it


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
    source = encoder_folder(fetch(config.source, config.revision))
    is_lora = bool(args.fine_tuning and args.fine_tuning.lora_rank)
    if is_lora:
        _check_takes_lora(config, source)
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

    tuning = args.fine_tuning and choose_layers(encoder, args.fine_tuning)
    bf16 = bool(tuning and has_bfloat16(encoder.transformer.device)) if args.bf16 is None else args.bf16
    if tuning:  # it is too slow to repeat for each fold
        folds = [max(folds, key=lambda fold: int(fold.sum()))]
        seen.update(compress(hashes, ~folds[0]))
        if is_lora:
            add_lora(encoder.transformer, tuning)
        freeze(encoder, tuning)  # here too, so that a wrong number fails at once
    with remembering(encoder, frozen_layers(encoder, tuning) if tuning else []):
        if tuning:
            training = data.subset(~folds[0])
            fine_tune(encoder, fit_head(training, _embed(encoder, training, bf16)), training, tuning, bf16)
        embeddings = _embed(encoder, data, bool(args.bf16))  # by default in float32, as it will be served
    scores = _cross_validate(examples, data, embeddings, folds)
    head = fit_head(data, embeddings)
    held_out = _calibrate(head, label_centroids(data, embeddings), scores, args.reject_rate)

    _save_encoder(encoder, source, config, folder / storage.ENCODER, tuning)
    write_seen(folder / storage.ENCODER, seen)
    storage.write_head(folder, head, held_out.threshold, config.source, fine_tuned=bool(args.fine_tuning))
    return TrainingReport(data, held_out, uses_distance=head.centroids is not None)


def _check_takes_lora(config: RouterConfig, source: Path) -> None:
    """Raise before the training, if its result could not be served."""
    if is_only_adapter(source) or storage.is_router(source.parent):
        raise LoadError(
            f"--lora needs the original encoder as --source, and {config.source} is a fine-tune of it."
        )
    with load_errors(source):
        saved = SavedModules.read(source)
        find_family(saved.folder, config)
        if saved.model_type:
            saved.pooling()
            saved.layers(torch.device("cpu"))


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


def _save_encoder(
    encoder: SentenceEncoder, source: Path, config: RouterConfig, folder: Path, args: FineTuningArgs | None
) -> None:
    """Save the source model through sentence-transformers, with its pooling and prompts but our weights."""
    model = load_pretrained(
        SentenceTransformer, source, torch.device("cpu"), torch.float32, config.trust_remote_code
    )
    if args and args.lora_rank:  # then only that is saved, with the name of its base
        transformer: Any = model[0].auto_model
        add_lora(transformer, args)
        [lora] = transformer.peft_config.values()
        lora.base_model_name_or_path = str(source) if is_local(config.source) else config.source
        lora.revision = resolve_revision(config.source, config.revision)
    model[0].load_state_dict(encoder.first.state_dict())
    model.save(str(folder), create_model_card=False)
