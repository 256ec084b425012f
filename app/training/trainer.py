"""Trains a LoRA adapter on chats, scores it on held-out ones, and saves it."""

import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm import tqdm
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerControl, TrainerState

from app import sources
from app.config import GeneratorConfig
from app.errors import ConfigError, ContextLengthExceeded, InvalidRequest, LoadError
from app.kernels.devices import pick_device
from app.models.checkpoint import checkpoint_fingerprint, read_config
from app.models.preflight import check_before_download
from app.sources import adapter_files
from app.sources.base_identity import identify, is_named_base
from app.sources.output_folder import OutputFolder
from app.sources.tokenizer_files import Files
from app.training.checkpoints import Checkpoints
from app.training.forward import MICRO_BATCH_TOKENS, AnswerScorer, Score
from app.training.model import load_base, with_new_adapter, with_saved_adapter
from app.training.report import PLOT, RECORD, TrainingRecord
from app.training.sequences import ChatEncoder, TrainingChat, TrainingSequence

EPOCHS, MIN_STEPS = 3, 24  # a small file gets more epochs, to reach this many steps
_NUM_SCORES = 4  # of the held-out rows, after the one before training
Note = Callable[[str], None]


@dataclass(frozen=True)
class AdapterSettings:
    """The options of a training run. None stands for a default that depends on the model or on the rows."""

    rank: int
    batch_size: int
    epochs: int | None = None
    learning_rate: float | None = None
    layers: int | None = None
    max_length: int | None = None
    seed: int = 0
    start: str | None = None  # the source of an adapter to train further, whose rank and layers then apply


def train_adapter(
    rows: Sequence[TrainingChat],
    held_out_rows: Sequence[TrainingChat],
    base: GeneratorConfig,
    out: Path,
    settings: AdapterSettings,
    note: Note,
) -> TrainingRecord:
    """Train an adapter into `out`. After an interruption, the same call resumes from the last checkpoint."""
    own = {adapter_files.CONFIG, adapter_files.WEIGHTS[0], RECORD, PLOT}
    if earlier := TrainingRecord.read(out):
        own |= {name.partition("/")[0] for name in earlier.tokenizer_files}
    output = OutputFolder(out, "adapter", own, lambda _: earlier is not None)
    output.check()
    device = pick_device(base)
    check_before_download(base.source, base.revision)
    folder = sources.fetch(base.source, base.revision)
    start = adapter_files.adapter_folder(sources.fetch(settings.start)) if settings.start else None
    own_tokenizer = adapter_files.adapter_tokenizer_files(start) if start else {}

    encoder = ChatEncoder(folder, own_tokenizer, settings.max_length)
    training = _encode(encoder, rows, note)
    held_out = _encode(encoder, [replace(row, answers=row.answers[-1:]) for row in held_out_rows], note)
    if not training:
        raise ConfigError(f"No row fits in {encoder.max_length} tokens, so there is nothing to train on.")
    sequences, scored = ([each for row in part for each in row] for part in (training, held_out))
    settings = _with_defaults(settings, len(sequences), folder)
    weights = checkpoint_fingerprint(folder), start and adapter_files.adapter_digest(start)
    content = [(each, [tile.key for tile in each.tiles]) for each in (*sequences, *scored)]
    checkpoints = Checkpoints(out, sources.fingerprint([], weights, settings, len(scored), content))

    with output.writing(), checkpoints.held():
        for other in checkpoints.others():
            note(f"{other} holds an interrupted run with other rows or options. Delete it to give that up.")
        model = _load(base, folder, start, settings, device)
        if max(len(each.token_ids) for each in sequences) > 2 * MICRO_BATCH_TOKENS[device.type]:
            model.activation_checkpointing_enable({"use_reentrant": False})
        history = _fit(model, sequences, scored, settings, checkpoints, note)
        record = TrainingRecord(
            source=base.source,
            settings=asdict(settings) | {"rank": model.active_peft_config.r},
            num_rows=len(training),
            num_held_out=len(held_out),
            losses=[entry["loss"] for entry in history if "loss" in entry],
            held_out={entry["step"]: Score(**entry["held_out"]) for entry in history if "held_out" in entry},
            tokenizer_files=list(own_tokenizer),
        )
        with output.replacing() as staging:
            _save(model, base, own_tokenizer, staging)
            record.save(staging)
    return record


def _encode(encoder: ChatEncoder, rows: Sequence[TrainingChat], note: Note) -> list[list[TrainingSequence]]:
    """Return the sequences of each row that is not too long. Cutting one would teach a false answer."""
    encoded, too_long = [], []
    for row in tqdm(rows, desc="Tokenizing", unit="row", delay=2, leave=False, disable=None):
        try:
            encoded.append(encoder.encode(row))
        except ContextLengthExceeded:
            too_long.append(row.place)
        except InvalidRequest as error:
            raise LoadError(f"{row.place} cannot be trained on. {error.message}") from None
    if too_long:
        note(
            f"Rows left out for having over {encoder.max_length} tokens: {len(too_long)}, from {too_long[0]}."
        )
    return encoded


def _with_defaults(settings: AdapterSettings, num_sequences: int, folder: Path) -> AdapterSettings:
    epochs = max(EPOCHS, math.ceil(MIN_STEPS / math.ceil(num_sequences / settings.batch_size)))
    # A wider model needs a lower rate. This gives the usual 0.0002 at a width of 4,096.
    rate = min(
        1e-3, float(f"{2e-4 * (4096 / read_config(folder).get_text_config().hidden_size) ** 0.75:.2g}")
    )
    return replace(settings, epochs=settings.epochs or epochs, learning_rate=settings.learning_rate or rate)


def _load(
    base: GeneratorConfig, folder: Path, start: Path | None, settings: AdapterSettings, device: torch.device
) -> Any:
    transformers.logging.disable_progress_bar()
    transformers.set_seed(settings.seed)
    if start is None:
        return with_new_adapter(load_base(folder, device), settings.rank, settings.layers)
    model = with_saved_adapter(load_base(folder, device), start)
    named = model.active_peft_config.base_model_name_or_path
    if named and is_named_base(named, identify(base.source, base.revision, folder)) is False:
        raise LoadError(f"The adapter in {start} was made for '{named}', not for '{base.source}'.")
    model.active_peft_config.base_model_name_or_path = str(folder)  # or each checkpoint would ask the hub
    return model


def _fit(
    model: Any,
    sequences: list[TrainingSequence],
    held_out: list[TrainingSequence],
    settings: AdapterSettings,
    checkpoints: Checkpoints,
    note: Note,
) -> list[dict[str, Any]]:
    """Run the epochs, and return the log of losses and held-out scores."""
    assert settings.epochs and settings.learning_rate
    arguments = _OneDeviceArguments(
        str(checkpoints.folder),
        num_train_epochs=settings.epochs,
        per_device_train_batch_size=settings.batch_size,
        learning_rate=settings.learning_rate,
        warmup_steps=min(10, settings.epochs * len(sequences) // settings.batch_size // 10),
        seed=settings.seed,
        use_cpu=model.device.type == "cpu",
        save_strategy="no",
        save_total_limit=1,
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        report_to="none",
    )
    trainer = _AnswerTrainer(model, arguments, sequences)
    trainer.remove_callback(PrinterCallback)
    step, checkpoint = checkpoints.latest()
    num_tokens = sum(len(each.token_ids) for each in sequences)
    note(f"Training on {model.device.type}. Epochs: {settings.epochs}, of {num_tokens:,} tokens each.")
    if checkpoint:
        note(f"Resuming after step {step}.")
    with (
        tqdm(desc="Training", unit="step", initial=step, disable=None) as bar,
        checkpoints.stopping_on_signals(),
    ):
        trainer.add_callback(_Progress(bar, trainer.scorer, held_out, note))
        trainer.add_callback(checkpoints)
        try:
            trainer.train(checkpoint)
        except torch.OutOfMemoryError:
            raise LoadError("The device ran out of memory. Lower --max-length or --layers.") from None
    if (step := trainer.state.global_step) < trainer.state.max_steps:
        note(f"Stopped after step {step} of {trainer.state.max_steps}. Run the same command to resume.")
        raise KeyboardInterrupt
    return list(trainer.state.log_history)


def _save(model: Any, base: GeneratorConfig, own_tokenizer: Files, folder: Path) -> None:
    model.save_pretrained(folder)
    (folder / "README.md").unlink(missing_ok=True)  # an empty model card
    config = model.active_peft_config
    config.base_model_name_or_path, config.revision, config.inference_mode = base.source, base.revision, True
    config.save_pretrained(folder)
    for name, path in own_tokenizer.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)


class _OneDeviceArguments(transformers.TrainingArguments):
    """Keeps Trainer from splitting batches over all the GPUs that it sees."""

    @property
    def n_gpu(self) -> int:
        return min(1, int(super().n_gpu))


class _AnswerTrainer(Trainer):
    """A Trainer whose dataset is the indexes of some sequences, and whose loss is that of their answers."""

    def __init__(self, model: Any, arguments: Any, sequences: list[TrainingSequence]) -> None:
        indexes: Any = range(len(sequences))
        super().__init__(model, arguments, lambda batch: {"indexes": torch.tensor(batch)}, indexes)
        self.scorer, self._sequences = AnswerScorer(model), sequences

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: object = None) -> torch.Tensor:
        model.train()
        loss = self.scorer.backward([self._sequences[index] for index in inputs["indexes"].tolist()])
        if not loss.isfinite():
            raise ConfigError("The loss is no longer a finite number. Lower --learning-rate.")
        return loss


class _Progress(TrainerCallback):
    """Moves the progress bar, and scores the held-out rows into the log, which checkpoints include."""

    def __init__(self, bar: Any, scorer: AnswerScorer, held_out: list[TrainingSequence], note: Note) -> None:
        self._bar, self._scorer, self._held_out, self._note = bar, scorer, held_out, note

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._bar.total = state.max_steps
        if not state.global_step:
            self._score(state)

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        if (loss := given["logs"].get("loss")) is None:
            return
        self._bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        self._bar.update()
        if state.global_step in {
            math.ceil(state.max_steps * (i + 1) / _NUM_SCORES) for i in range(_NUM_SCORES)
        }:
            self._score(state)
            if self._bar.disable:  # the output is a log
                self._note(f"Step {state.global_step} of {state.max_steps}: the loss is {loss:.3f}.")

    def _score(self, state: TrainerState) -> None:
        if self._held_out:
            entry: Any = {"step": state.global_step, "held_out": asdict(self._scorer.score(self._held_out))}
            state.log_history.append(entry)
