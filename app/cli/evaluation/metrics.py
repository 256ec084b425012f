"""Scores a run's answers, and finds the metrics in which a model is worse than the baseline."""

import json
import math
import statistics
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import NoReturn

from app.cli.evaluation.client import Answer
from app.cli.evaluation.dataset import ChatExample
from app.cli.evaluation.runner import Run

Pairs = list[tuple[ChatExample, Answer]]  # one model's part of a run
_ROUNDING = 1e-9  # lets a change that equals the tolerance pass


def canonical_json(text: str) -> str | None:
    """Return a JSON object or array with its keys sorted and no spacing, or None for any other text."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON.")

    def parse_float(digits: str) -> float:
        return int(number) if (number := float(digits)).is_integer() else number  # 1.0 is 1 in JSON

    try:
        value = json.loads(text, parse_constant=refuse, parse_float=parse_float)
        return json.dumps(value, sort_keys=True) if isinstance(value, dict | list) else None
    except (ValueError, RecursionError):
        return None


def normalize(text: str) -> str:
    """Return the form in which two answers are compared."""
    text = unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip()
    return canonical_json(text) or text


def is_exact_match(example: ChatExample, answer: Answer) -> bool | None:
    """Return whether the answer is the expected one, or None if none is expected."""
    if (expected := example.expected_text) is None:
        return None
    return answer.text is not None and normalize(answer.text) == normalize(expected)


def is_valid_json(example: ChatExample, answer: Answer) -> bool | None:
    """Return whether the answer is a JSON object or array, or None if the expected answer is not one."""
    if (expected := example.expected_text) is not None and canonical_json(expected) is None:
        return None
    return answer.text is not None and canonical_json(answer.text) is not None


def percentage(check: Callable[[ChatExample, Answer], bool | None], pairs: Pairs) -> float | None:
    outcomes = [outcome for pair in pairs if (outcome := check(*pair)) is not None]
    return 100 * sum(outcomes) / len(outcomes) if outcomes else None


def mean_loss(pairs: Pairs) -> float | None:
    """Return the mean over the tokens of all the expected answers, as a trainer does for one batch."""
    losses = [answer.loss for _, answer in pairs if answer.loss]
    return sum(loss.total for loss in losses) / sum(loss.num_tokens for loss in losses) if losses else None


def latency_percentile(pairs: Pairs, percent: int) -> float | None:
    """Return a percentile of the latencies in seconds, by the nearest-rank method."""
    latencies = sorted(answer.latency_s for _, answer in pairs if answer.latency_s is not None)
    return latencies[math.ceil(len(latencies) * percent / 100) - 1] if latencies else None


def pairs_of(run: Run, model: int) -> Pairs:
    return [(row.example, row.answers[model]) for row in run.rows]


@dataclass(frozen=True)
class Summary:
    """One model's metrics. A metric that could not be measured is None."""

    model: str
    exact_match: float | None  # in percent
    valid_json: float | None  # in percent
    loss: float | None
    loss_rows: int
    latency_p50_s: float | None
    latency_p95_s: float | None
    mean_output_tokens: float | None
    cut_off: int
    failed: int
    fingerprints: list[str]


def summarize(run: Run) -> list[Summary]:
    return [_summarize(name, pairs_of(run, index)) for index, name in enumerate(run.models)]


def _summarize(model: str, pairs: Pairs) -> Summary:
    answers = [answer for _, answer in pairs]
    lengths = [answer.output_tokens for answer in answers if answer.output_tokens is not None]
    return Summary(
        model=model,
        exact_match=percentage(is_exact_match, pairs),
        valid_json=percentage(is_valid_json, pairs),
        loss=mean_loss(pairs),
        loss_rows=sum(answer.loss is not None for answer in answers),
        latency_p50_s=latency_percentile(pairs, 50),
        latency_p95_s=latency_percentile(pairs, 95),
        mean_output_tokens=statistics.fmean(lengths) if lengths else None,
        cut_off=sum(answer.finish_reason == "length" for answer in answers),
        failed=sum(answer.error is not None for answer in answers),
        fingerprints=sorted({answer.fingerprint for answer in answers if answer.fingerprint}),
    )


# Regressions


@dataclass(frozen=True)
class Metric:
    """A metric that can fail a CI job."""

    measure: Callable[[Pairs], float | None]
    regression: Callable[
        [float, float], float
    ]  # from the baseline's value and a candidate's; above 0 is worse
    unit: str  # of a regression and its tolerance
    default_tolerance: float


METRICS = {
    "exact_match": Metric(lambda pairs: percentage(is_exact_match, pairs), lambda a, b: a - b, "points", 0),
    "valid_json": Metric(lambda pairs: percentage(is_valid_json, pairs), lambda a, b: a - b, "points", 0),
    "loss": Metric(mean_loss, lambda a, b: b - a, "nats", 0.01),
    "latency": Metric(
        lambda pairs: latency_percentile(pairs, 50), lambda a, b: 100 * (b / a - 1), "percent", math.inf
    ),
}


def find_regressions(run: Run, tolerances: Mapping[str, float]) -> Iterator[str]:
    """Describe each metric in which a model is worse than the first by more than the tolerance.

    A metric that cannot be measured is skipped, unless `tolerances` names it.
    """
    for index, model in enumerate(run.models[1:], start=1):
        baseline, candidate = pairs_of(run, 0), pairs_of(run, index)
        scored = [row.answers[0].loss and row.answers[index].loss for row in run.rows]
        for name, metric in METRICS.items():
            if (tolerance := tolerances.get(name, metric.default_tolerance)) == math.inf:
                continue
            before, after = (
                metric.measure(list(compress(pairs, scored)) if name == "loss" else pairs)
                for pairs in (baseline, candidate)
            )
            if before is None or after is None:
                if name in tolerances:
                    yield f"{model}: {name} has a tolerance, but could not be compared with {run.models[0]}."
            elif (amount := metric.regression(before, after)) > tolerance + _ROUNDING:
                yield (
                    f"{model}: {name} is {after:.4g}, against {before:.4g} for {run.models[0]}. "
                    f"That is {amount:.4g} {metric.unit} worse, and the tolerance is {tolerance:g}."
                )


def find_shortfalls(summaries: list[Summary], min_exact_match: float) -> Iterator[str]:
    """Describe each model whose exact match is below the minimum. The first of several is exempt."""
    for summary in summaries[1:] or summaries:
        if (score := summary.exact_match or 0) < min_exact_match - _ROUNDING:
            yield f"{summary.model}: exact_match is {score:.4g}, and the minimum is {min_exact_match:g}."
