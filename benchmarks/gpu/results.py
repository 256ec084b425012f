"""What a run finds. A check that fails makes the run fail; a target that is missed does not."""

import statistics
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

# Of a whole model's outputs. One kernel has a tighter one of its own.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1.5e-2, torch.bfloat16: 1e-1}

Outputs = NDArray[np.float32]  # [rows, values]


@dataclass(frozen=True)
class Check:
    name: str
    measured: float | str
    wanted: str
    passed: bool

    @classmethod
    def at_most(cls, name: str, value: float, limit: float) -> "Check":
        return cls(name, value, f"<= {limit:g}", value <= limit)  # NaN never passes

    @classmethod
    def equal(cls, name: str, value: float | str, wanted: float | str) -> "Check":
        return cls(name, value, str(wanted), value == wanted)


@dataclass(frozen=True)
class Figure:
    name: str
    runs: list[float]
    target: float | None = None  # the least that is hoped for
    column: str | None = None  # its heading in the table for the manual, if it is in that

    @property
    def median(self) -> float:
        return statistics.median(self.runs)


Result = Check | Figure


def relative_errors(ours: Outputs, theirs: Outputs) -> NDArray[np.float64]:
    """Row by row, so that one wrong sequence is not lost among many right ones."""
    exact = theirs.astype(np.float64)
    return np.linalg.norm(ours - exact, axis=1) / np.linalg.norm(exact, axis=1)


def agreement(name: str, ours: Outputs, theirs: Outputs, dtype: torch.dtype) -> Check:
    return Check.at_most(name, float(relative_errors(ours, theirs).max()), TOLERANCE[dtype])


def contrast(name: str, some: Outputs, others: Outputs, dtype: torch.dtype) -> Check:
    """A control. Agreement proves nothing unless the wrong answer lies well outside the tolerance."""
    distance, least = float(np.median(relative_errors(some, others))), 2 * TOLERANCE[dtype]
    return Check(f"control: {name}", distance, f">= {least:g}", distance >= least)


def runs_on(engine: str, runtime: str, wanted: str, warnings: list[str] | tuple[str, ...]) -> Check:
    """An engine may keep its runtime's name and give up a part of it, which only a warning tells."""
    return Check.equal(f"{engine}: runtime", "; ".join([runtime, *warnings]), wanted)
