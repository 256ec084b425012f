"""A training run's results, as text and as a plot."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from app.encoders.router.dataset import RouterDataset
from app.encoders.training.calibration import Predictions

MAX_CONFUSIONS = 10
MAX_LABEL_LENGTH = 32  # in the plot


@dataclass(frozen=True)
class TrainingReport:
    """A trained router's metrics on held-out examples. `str` gives them as text."""

    data: RouterDataset
    held_out: Predictions
    threshold: float

    def __str__(self) -> str:
        spec, held_out = self.data.tokenizer.spec, self.held_out
        metrics = {
            "Distinct examples": len(self.data.inputs),
            "Labels": len(self.data.labels),
            "History": "used" if spec.uses_history else "none",
            "Features": len(spec.default_features) or "none",
            "Held-out rows": f"{len(held_out.truth)}, {(~held_out.in_scope).sum()} of them out of scope",
            "Threshold": self.threshold,
            "In-scope accuracy": f"{_percent(held_out.accuracy(self.threshold))} "
            f"(a rejected row is wrong; {_percent(held_out.accuracy(0))} with no threshold)",
            "In-scope rejected": _percent(held_out.rejection_rate(self.threshold)),
            "Out-of-scope recall": _percent(held_out.out_of_scope_recall(self.threshold)),
        }
        lines = [f"{name:21}{value}" for name, value in metrics.items()]
        if confusions := held_out.confusions(MAX_CONFUSIONS):
            lines += ["", "Most confused (true label -> chosen label)"]
            lines += [
                f"{count:6}  {_name(truth)} -> {_name(predicted)}" for (truth, predicted), count in confusions
            ]
        if unmeasured := sorted(set(self.data.labels) - set(held_out.truth.tolist())):
            lines += ["", f"Too few rows to hold any out: {', '.join(map(_name, unmeasured))}"]
        return "\n".join(lines) + "\n"

    def plot(self, path: Path) -> None:
        # Labels are the user's text: they must not be parsed as markup, and the viewer's fonts draw them.
        settings = matplotlib.rc_context(
            {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}
        )
        with settings, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = Figure(figsize=(12, 4.5), layout="constrained")
            self._plot_thresholds(figure.add_subplot(1, 2, 1))
            self._plot_confusions(figure.add_subplot(1, 2, 2))
            figure.savefig(path)

    def _plot_thresholds(self, axes: Axes) -> None:
        curves = {
            "In-scope accuracy": self.held_out.accuracy,
            "In-scope rejected": self.held_out.rejection_rate,
            "Out-of-scope recall": self.held_out.out_of_scope_recall,
        }
        thresholds = np.linspace(0, 1, 101)
        for name, curve in curves.items():
            if curve(0) is not None:
                axes.plot(thresholds, np.array([curve(threshold) for threshold in thresholds]), label=name)
        axes.axvline(self.threshold, color="grey", linestyle=":", label=f"Threshold {self.threshold}")
        axes.set(title="Held-out rows at each threshold", xlabel="min_confidence", xlim=(0, 1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(frameon=False)

    def _plot_confusions(self, axes: Axes) -> None:
        confusions = self.held_out.confusions(MAX_CONFUSIONS)
        names = [" → ".join(_shorten(_name(label)) for label in pair) for pair, _ in confusions]
        axes.barh(range(len(names)), [count for _, count in confusions])
        axes.set_yticks(range(len(names)), names)
        axes.set(title="Most confused (true → chosen)" if names else "No label was confused", xlabel="Rows")
        axes.set_ylim(MAX_CONFUSIONS - 0.5, -0.5)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _percent(share: float | None) -> str:
    return "not measured" if share is None else f"{share:.1%}"


def _name(label: str) -> str:
    """Return a label with control characters escaped, as they would affect a terminal and break an SVG."""
    return (label if label.isprintable() else repr(label)) or "(none of these)"


def _shorten(name: str) -> str:
    return name if len(name) <= MAX_LABEL_LENGTH else f"{name[: MAX_LABEL_LENGTH - 1]}…"
