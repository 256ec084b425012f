"""The record of a training run, which is saved with its adapter, and its loss plot."""

from pathlib import Path
from typing import Self

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from pydantic import BaseModel

from app.training.forward import Score

FORMAT = 1
RECORD, PLOT = "training.json", "loss.svg"


class TrainingRecord(BaseModel):
    """The content of `training.json`."""

    roundhouse_training: int = FORMAT  # the format's version
    source: str
    settings: dict[str, int | float | str | None]
    num_rows: int
    num_held_out: int
    losses: list[float]  # of each step's batch
    held_out: dict[int, Score]  # by the number of steps before it, from 0
    tokenizer_files: list[str]  # those that were copied from the adapter that the run began with

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return a folder's record, or None if it has none or another program's file of the same name."""
        try:
            return cls.model_validate_json((folder / RECORD).read_bytes())
        except (OSError, ValueError):
            return None

    def save(self, folder: Path) -> None:
        (folder / RECORD).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.add_subplot(xlabel="Step", ylabel="Loss (nats a token)", yscale="log")
        axes.plot(range(len(self.losses)), self.losses, linewidth=1, label="Training batch")
        if self.held_out:
            losses = [score.loss for score in self.held_out.values()]
            axes.plot(list(self.held_out), losses, marker="o", label="Held-out rows")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(frameon=False)
        with matplotlib.rc_context({"text.usetex": False}):
            figure.savefig(folder / PLOT)
