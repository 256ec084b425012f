"""A training run's results, as text, as a plot and as tables of mistakes."""

import csv
import json
import warnings
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from app.encoders.router import storage
from app.encoders.router.dataset import RouterDataset
from app.encoders.training.distance import MIN_OUT_OF_SCOPE
from app.encoders.training.evaluation import METRICS, Comparison, Evaluation, Outcome

MAX_CONFUSIONS = 10
MAX_MISTAKES = 10  # in each list of the text; the CSV files have them all
MAX_LABEL_LENGTH = 32  # in the plot
MAX_TEXT_LENGTH = 100
FORMULA_PREFIXES = ("=", "+", "-", "@")


@dataclass(frozen=True)
class TrainingReport:
    """A trained router's metrics on held-out examples and on a test file. `str` gives them as text."""

    data: RouterDataset
    held_out: Evaluation
    uses_distance: bool
    test: Comparison | None = None

    def __str__(self) -> str:
        lines = self._held_out_lines() + (_test_lines(self.test) if self.test else [])
        return "\n".join(lines) + "\n"

    def write(self, folder: Path) -> None:
        (folder / storage.REPORT).write_text(str(self), encoding="utf-8")
        self._plot(folder / storage.PLOT)
        _write_mistakes(self.held_out, folder / storage.MISTAKES)
        if self.test:
            _write_mistakes(self.test.new, folder / storage.TEST_MISTAKES)

    def _held_out_lines(self) -> list[str]:
        spec = self.data.tokenizer.spec
        held_out = self.held_out.predictions
        threshold = self.held_out.threshold
        no_distance = (
            f"none (it needs {MIN_OUT_OF_SCOPE} held-out rows that are out of scope, and far from the rest)"
        )
        metrics = {
            "Distinct examples": len(self.data.inputs),
            "Labels": len(self.data.labels),
            "History": "used" if spec.uses_history else "none",
            "Features": len(spec.default_features) or "none",
            "Held-out rows": f"{len(held_out.truth)}, {(~held_out.in_scope).sum()} of them out of scope",
            "Distance score": "used" if self.uses_distance else no_distance,
            "Threshold": threshold,
            "In-scope accuracy": f"{_percent(held_out.accuracy(threshold))} "
            f"(a rejected row is wrong; {_percent(held_out.accuracy(0))} with no threshold)",
            "In-scope rejected": _percent(held_out.rejection_rate(threshold)),
            "Out-of-scope recall": _percent(held_out.out_of_scope_recall(threshold)),
        }
        lines = [f"{name:21}{value}" for name, value in metrics.items()]
        if confusions := held_out.confusions(MAX_CONFUSIONS):
            lines += ["", "Most confused (true label -> chosen label)"]
            lines += [
                f"{count:6}  {_name(truth)} -> {_name(predicted)}" for (truth, predicted), count in confusions
            ]
        if unmeasured := sorted(set(self.data.labels) - set(held_out.truth.tolist())):
            lines += ["", f"Too few rows to hold any out: {', '.join(map(_name, unmeasured))}"]
        return lines + _mistake_lines(f"Held-out mistakes, in {storage.MISTAKES}", self.held_out.mistakes())

    def _plot(self, path: Path) -> None:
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
        predictions, chosen = self.held_out.predictions, self.held_out.threshold
        thresholds = np.linspace(0, 1, 101)
        for name, metric in METRICS.items():
            if metric(predictions, 0) is not None:
                axes.plot(thresholds, np.array([metric(predictions, t) for t in thresholds]), label=name)
        axes.axvline(chosen, color="grey", linestyle=":", label=f"Threshold {chosen}")
        axes.set(title="Held-out rows at each threshold", xlabel="min_confidence", xlim=(0, 1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(frameon=False)

    def _plot_confusions(self, axes: Axes) -> None:
        confusions = self.held_out.predictions.confusions(MAX_CONFUSIONS)
        names = [
            " → ".join(_shorten(_name(label), MAX_LABEL_LENGTH) for label in pair) for pair, _ in confusions
        ]
        axes.barh(range(len(names)), [count for _, count in confusions])
        axes.set_yticks(range(len(names)), names)
        axes.set(title="Most confused (true → chosen)" if names else "No label was confused", xlabel="Rows")
        axes.set_ylim(MAX_CONFUSIONS - 0.5, -0.5)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _test_lines(test: Comparison) -> list[str]:
    new, baseline = test
    routers = {"This router": new} | ({"Baseline": baseline} if baseline else {})
    rows = [["", *routers]]
    rows += [[name, *(_percent(router.metric(name)) for router in routers.values())] for name in METRICS]
    lines = [
        "",
        f"{'Test rows':21}{len(new.examples)}, {(~new.predictions.in_scope).sum()} of them out of scope",
    ]
    lines += [(f"{name:21}" + "".join(f"{cell:14}" for cell in cells)).rstrip() for name, *cells in rows]
    if baseline:
        lines += [
            f"{'Fixed mistakes':21}{test.num_fixed()}",
            f"{'New mistakes':21}{len(test.new_mistakes())}",
        ]
        lines += _mistake_lines("New mistakes, where the baseline was right", test.new_mistakes())
    return lines + _mistake_lines(f"Test mistakes, in {storage.TEST_MISTAKES}", new.mistakes())


def _mistake_lines(title: str, mistakes: list[Outcome]) -> list[str]:
    if not mistakes:
        return []
    shown = mistakes[:MAX_MISTAKES]
    lines = ["", f"{title} (the {len(shown)} most confident of {len(mistakes)})"]
    for example, predicted, confidence, rejected in shown:
        decision = _name(predicted) + (", rejected" if rejected and predicted else "")
        text = _shorten(example.text, MAX_TEXT_LENGTH)
        lines.append(f"{confidence:6.2f}  {_name(example.label)} -> {decision}: {text!r}")
    return lines


def _write_mistakes(evaluation: Evaluation, path: Path) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the BOM to read UTF-8
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)  # some locales would split a cell at a semicolon
        writer.writerow(["text", "label", "predicted", "confidence", "rejected", "history", "features"])
        for example, predicted, confidence, rejected in evaluation.mistakes():
            features = json.dumps(example.features) if example.features else ""
            cells = example.text, example.label, predicted, f"{confidence:.3f}", json.dumps(rejected)
            writer.writerow(map(_escape_formula, [*cells, example.history, features]))


def _escape_formula(cell: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(FORMULA_PREFIXES) else cell


def _percent(share: float | None) -> str:
    return "not measured" if share is None else f"{share:.1%}"


def _name(label: str) -> str:
    """Return a label with control characters escaped, as they would affect a terminal and break an SVG."""
    return (label if label.isprintable() else repr(label)) or "(none of these)"


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
