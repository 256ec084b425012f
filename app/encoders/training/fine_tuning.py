"""Training an encoder and its head together."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn.functional import cross_entropy
from tqdm import tqdm
from transformers import get_linear_schedule_with_warmup

from app.encoders.models.encoder import Encoder
from app.encoders.passes import plan, token_budget
from app.encoders.router.heads import TrainedHead
from app.encoders.training.dataset import Dataset
from app.errors import ModelFault

BATCH = 64
HEAD_SPEEDUP = 30  # the head's weights are that much larger than the encoder's
SMOOTHING = 0.1  # the fitted head is already right on most rows, which would leave little to learn from


class Schedule(NamedTuple):
    epochs: int
    learning_rate: float


def fine_tune(encoder: Encoder, head: TrainedHead, data: Dataset, schedule: Schedule) -> None:
    """`head` is fitted already: a random one's gradients would undo what the encoder knows."""
    torch.manual_seed(0)
    batches = [
        b.tolist() for _ in range(schedule.epochs) for b in torch.randperm(len(data.turns)).split(BATCH)
    ]
    # Examples hold few of the words, and moving only those would part them from their synonyms.
    encoder.transformer.get_input_embeddings().requires_grad_(False)
    tuned = [weight for weight in encoder.transformer.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(tuned, lr=schedule.learning_rate, fused=True)
    optimiser.add_param_group({"params": head.parameters(), "lr": schedule.learning_rate * HEAD_SPEEDUP})
    pace = get_linear_schedule_with_warmup(optimiser, len(batches) // 10, len(batches))

    encoder.train()
    for batch in (progress := tqdm(batches, "Fine-tuning", unit="step")):
        total = 0.0
        for loss in _losses(encoder, head, data, batch):
            loss.backward()
            total += loss.item()
        if not torch.nn.utils.clip_grad_norm_(tuned, 1.0).isfinite():
            raise ModelFault("Fine-tuning diverged. Try a lower --learning-rate.")
        optimiser.step()
        optimiser.zero_grad()
        pace.step()
        progress.set_postfix(loss=f"{total:.3f}", refresh=False)
    encoder.eval()


def _losses(encoder: Encoder, head: TrainedHead, data: Dataset, batch: list[int]) -> Iterator[torch.Tensor]:
    """A batch's loss in parts of similar lengths, which spares padding and bounds the memory."""
    widths = [data.turns[index].length * data.tokenizer.context.rows for index in batch]
    weights = data.weights
    for members in plan(widths, token_budget(encoder.transformer.device) // 2):
        chosen = [batch[member] for member in members]
        turns = [data.turns[index] for index in chosen]
        ids, mask, features = data.tokenizer.batch(turns, max(turn.length for turn in turns))
        vectors = encoder(encoder.tensor(ids), encoder.tensor(mask)).cpu()
        logits = head(vectors, torch.from_numpy(features))
        errors = cross_entropy(logits, data.targets[chosen], reduction="none", label_smoothing=SMOOTHING)
        yield errors @ weights[chosen] / BATCH
