"""From examples to a router's folder."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from sentence_transformers import SentenceTransformer
from tqdm import tqdm

from app.config import RouterConfig
from app.devices import pick_device
from app.encoders.examples import Example
from app.encoders.models.checkpoints import load_with, loading
from app.encoders.models.sentence_encoder import SentenceEncoder
from app.encoders.router import saved
from app.encoders.router.heads import TrainedHead
from app.encoders.router.turns import Context, tokenizer_for
from app.encoders.training.calibration import Decisions, best_temperature
from app.encoders.training.dataset import Dataset
from app.encoders.training.fine_tuning import Schedule, fine_tune
from app.encoders.training.fitting import fit_head
from app.encoders.training.report import Report
from app.errors import LoadError
from app.sources import fetch

FOLDS = 5
ENOUGH_TO_CALIBRATE = 500  # rows. With more than that in a fold, fine-tuning holds out less, down to a tenth


class Trained(NamedTuple):
    head: TrainedHead
    logits: torch.Tensor  # for held-out rows, each by a head that never saw it
    targets: torch.Tensor


def train_router(
    examples: list[Example], config: RouterConfig, out: Path, give_up: float, tuning: Schedule | None
) -> Report:
    """`config` names the encoder. The threshold rejects the share `give_up` of the right decisions."""
    with saved.drafting(out) as draft:
        source = saved.encoder_folder(fetch(config.source, config.revision))
        with loading(source):
            encoder = SentenceEncoder.load(
                source, pick_device(config), torch.float32, config.trust_remote_code
            )
        data = Dataset.of(examples, tokenizer_for(encoder, config, Context.of(examples)))
        if not data.folds(FOLDS):
            raise LoadError("Every label has only one example, so none can be held out. Add more.")

        head, logits, targets = _tune(encoder, data, tuning) if tuning else _cross_validate(encoder, data)
        head.temperature.fill_(best_temperature(logits, targets))
        held_out = Decisions.of(logits / head.temperature, targets, data.labels)
        report = Report(data, held_out, held_out.threshold(give_up))

        _save_encoder(encoder, source, config, draft / saved.ENCODER)
        saved.write_head(draft, head, report.threshold, config.source, fine_tuned=bool(tuning))
        (draft / saved.REPORT).write_text(str(report), encoding="utf-8")
        report.plot(draft / saved.PLOT)
    return report


def _cross_validate(encoder: SentenceEncoder, data: Dataset) -> Trained:
    """Heads are cheap, so every row is held out from one of them, and the last learns from all."""
    vectors, logits, targets = _encode(encoder, data), [], []
    for fold in tqdm(data.folds(FOLDS), "Fitting heads", unit="fold"):
        head = fit_head(data.where(~fold), vectors[~fold])
        logits.append(head(vectors[fold], data.features[fold]).detach())
        targets.append(data.targets[fold])
    return Trained(fit_head(data, vectors), torch.cat(logits), torch.cat(targets))


def _tune(encoder: SentenceEncoder, data: Dataset, schedule: Schedule) -> Trained:
    fold = data.folds(min(max(len(data.turns) // ENOUGH_TO_CALIBRATE, FOLDS), 10))[0]
    training, held_out = data.where(~fold), data.where(fold)
    head = fit_head(training, _encode(encoder, training))
    fine_tune(encoder, head, training, schedule)
    return Trained(head, head(_encode(encoder, held_out), held_out.features).detach(), held_out.targets)


def _encode(encoder: SentenceEncoder, data: Dataset) -> torch.Tensor:
    return data.vectors(encoder, partial(tqdm, desc="Encoding", unit="pass"))


def _save_encoder(encoder: SentenceEncoder, source: Path, config: RouterConfig, folder: Path) -> None:
    """As sentence-transformers saves the source, with its pooling and prompts, but with these weights."""
    model = load_with(
        SentenceTransformer, source, torch.device("cpu"), torch.float32, config.trust_remote_code
    )
    model[0].load_state_dict(encoder.first.state_dict())
    model.save(str(folder), create_model_card=False)
