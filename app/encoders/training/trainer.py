"""Trains a router on examples, and writes its folder."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from sentence_transformers import SentenceTransformer
from tqdm import tqdm

from app.config import RouterConfig
from app.devices import pick_device
from app.encoders.models.checkpoint import load_pretrained
from app.encoders.models.files import load_errors
from app.encoders.models.sentence_encoder import SentenceEncoder
from app.encoders.router import storage
from app.encoders.router.dataset import RouterDataset
from app.encoders.router.examples import Example
from app.encoders.router.fitting import fit_head
from app.encoders.router.heads import TrainedHead
from app.encoders.training.calibration import Predictions, best_temperature
from app.encoders.training.fine_tuning import FineTuningArgs, fine_tune
from app.encoders.training.report import TrainingReport
from app.errors import LoadError
from app.sources import fetch

NUM_FOLDS = 5
CALIBRATION_SIZE = 500  # with more examples than this in a fold, fine-tuning holds out less, down to a tenth


class TrainingResult(NamedTuple):
    """A trained head, with the logits and targets of the held-out examples."""

    head: TrainedHead
    logits: torch.Tensor  # each from a head that never saw the example
    targets: torch.Tensor


def train_router(
    examples: list[Example], config: RouterConfig, out: Path, reject_rate: float, args: FineTuningArgs | None
) -> TrainingReport:
    """Train a head on the encoder that `config` names, and fine-tune the encoder too if `args` is given.

    The confidence threshold is set to reject the share `reject_rate` of the correct predictions.
    """
    with storage.staging_folder(out) as staging:
        source = storage.encoder_folder(fetch(config.source, config.revision))
        with load_errors(source):
            encoder = SentenceEncoder.load(
                source, pick_device(config), torch.float32, config.trust_remote_code
            )
        data = RouterDataset.from_examples(examples, encoder, config)
        if not data.folds(NUM_FOLDS):
            raise LoadError("Every label has only one example, so none can be held out. Add more.")

        head, logits, targets = _train_both(encoder, data, args) if args else _train_head(encoder, data)
        head.temperature.fill_(best_temperature(logits, targets))
        held_out = Predictions.from_logits(logits / head.temperature, targets, data.labels)
        report = TrainingReport(data, held_out, held_out.threshold(reject_rate))

        _save_encoder(encoder, source, config, staging / storage.ENCODER)
        storage.write_head(staging, head, report.threshold, config.source, fine_tuned=bool(args))
        (staging / storage.REPORT).write_text(str(report), encoding="utf-8")
        report.plot(staging / storage.PLOT)
    return report


def _train_head(encoder: SentenceEncoder, data: RouterDataset) -> TrainingResult:
    """Cross-validate, because heads are cheap to fit, and then fit the final head on all examples."""
    embeddings, logits, targets = _embed(encoder, data), [], []
    for fold in tqdm(data.folds(NUM_FOLDS), "Fitting heads", unit="fold"):
        head = fit_head(data.subset(~fold), embeddings[~fold])
        logits.append(head(embeddings[fold], data.features[fold]).detach())
        targets.append(data.targets[fold])
    return TrainingResult(fit_head(data, embeddings), torch.cat(logits), torch.cat(targets))


def _train_both(encoder: SentenceEncoder, data: RouterDataset, args: FineTuningArgs) -> TrainingResult:
    """Fit a head and then fine-tunes it with the encoder, holding out a single fold."""
    fold = data.folds(min(max(len(data.inputs) // CALIBRATION_SIZE, NUM_FOLDS), 10))[0]
    training, held_out = data.subset(~fold), data.subset(fold)
    head = fit_head(training, _embed(encoder, training))
    fine_tune(encoder, head, training, args)
    return TrainingResult(head, head(_embed(encoder, held_out), held_out.features).detach(), held_out.targets)


def _embed(encoder: SentenceEncoder, data: RouterDataset) -> torch.Tensor:
    return data.embed(encoder, partial(tqdm, desc="Encoding", unit="pass"))


def _save_encoder(encoder: SentenceEncoder, source: Path, config: RouterConfig, folder: Path) -> None:
    """Save the source model through sentence-transformers, with its pooling and prompts but our weights."""
    model = load_pretrained(
        SentenceTransformer, source, torch.device("cpu"), torch.float32, config.trust_remote_code
    )
    model[0].load_state_dict(encoder.first.state_dict())
    model.save(str(folder), create_model_card=False)
