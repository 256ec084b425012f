"""Presents a run as a table for the terminal, as JSON for CI, and as an HTML page of the rows that differ."""

import re
from dataclasses import asdict, dataclass
from difflib import SequenceMatcher
from importlib.resources import files
from typing import Any

import jinja2

from app.cli.evaluation.client import Answer
from app.cli.evaluation.dataset import ChatExample
from app.cli.evaluation.metrics import Summary, is_exact_match, is_valid_json, normalize
from app.cli.evaluation.runner import Row, Run
from app.cli.evaluation.turns import message_text
from app.cli.terminal import escape_controls

_MAX_DIFF_TOKENS = 1000  # the time of a diff grows with the square of this, or faster
_SECTIONS = ("Worse than the baseline", "Better than the baseline", "Other differences")


@dataclass(frozen=True)
class Report:
    """A run with its metrics, and the checks that it failed."""

    file: str
    run: Run
    summaries: list[Summary]
    regressions: list[str]

    def table(self) -> list[list[str]]:
        """Return a header and a row for each model."""
        header = [
            "model",
            "exact match",
            "valid JSON",
            "loss",
            "latency p50",
            "latency p95",
            "tokens",
            "failed",
        ]
        rows = [
            [
                summary.model,
                _format("{:.1f}%", summary.exact_match),
                _format("{:.1f}%", summary.valid_json),
                _format("{:.4f}", summary.loss),
                _format("{:.3f} s", summary.latency_p50_s),
                _format("{:.3f} s", summary.latency_p95_s),
                _format("{:.1f}", summary.mean_output_tokens),
                str(summary.failed),
            ]
            for summary in self.summaries
        ]
        return [header, *rows]

    def warnings(self) -> list[str]:
        """Return what a reader must know to trust the table."""
        run, warnings = self.run, []
        if run.stop_reason:
            warnings.append(f"Only {len(run.rows)} of {run.num_examples} rows ran. {run.stop_reason}")
        for index, summary in enumerate(self.summaries):
            answers = [(row.example.line, row.answers[index]) for row in run.rows]
            problems = {
                "failed": [(line, answer.error) for line, answer in answers if answer.error],
                "had no loss": [(line, answer.loss_error) for line, answer in answers if answer.loss_error],
            }
            for problem, found in problems.items():
                if found:
                    (line, cause), share = found[0], f"{len(found)} of {len(answers)} rows"
                    warnings.append(f"{summary.model}: {share} {problem}. Line {line}: {cause}")
            if summary.cut_off:
                warnings.append(
                    f"{summary.model}: {summary.cut_off} of {len(answers)} answers hit the token limit."
                )
        return warnings

    def differing_rows(self) -> list[Row]:
        """Return the rows in which a request failed, or the answers and the expected one are not alike."""
        return [row for row in self.run.rows if _differs(row)]

    def to_json(self) -> dict[str, Any]:
        return {
            "file": self.file,
            "num_examples": self.run.num_examples,
            "stop_reason": self.run.stop_reason,
            "models": [asdict(summary) for summary in self.summaries],
            "regressions": self.regressions,
            "warnings": self.warnings(),
            "rows": [
                {
                    "line": example.line,
                    "messages": example.messages,
                    "expected": example.expected_text,
                    "answers": [
                        {"model": model} | _describe_answer(example, answer)
                        for model, answer in zip(self.run.models, answers, strict=True)
                    ],
                }
                for example, answers in self.run.rows
            ],
        }

    def to_html(self) -> str:
        """Return a page that needs no other file and runs no script."""
        sections: dict[str, list[Row]] = {title: [] for title in _SECTIONS}
        for row in self.differing_rows():
            sections[_section(row)].append(row)
        environment = jinja2.Environment(
            autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
        )
        template = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
        helpers = {"message_text": message_text, "is_exact_match": is_exact_match, "diff": _diff}
        return escape_controls(template.render(helpers, report=self, sections=sections))


def _format(pattern: str, value: float | None) -> str:
    return "-" if value is None else pattern.format(value)


def _describe_answer(example: ChatExample, answer: Answer) -> dict[str, Any]:
    return asdict(answer) | {
        "exact_match": is_exact_match(example, answer),
        "valid_json": is_valid_json(example, answer),
        "loss": answer.loss and answer.loss.total / answer.loss.num_tokens,
        "loss_tokens": answer.loss and answer.loss.num_tokens,
    }


def _differs(row: Row) -> bool:
    texts = [row.example.expected_text, *(answer.text for answer in row.answers)]
    distinct = {normalize(text) for text in texts if text is not None}
    return len(distinct) > 1 or any(answer.error for answer in row.answers)


def _section(row: Row) -> str:
    worse, better, other = _SECTIONS
    baseline, *candidates = (is_exact_match(row.example, answer) for answer in row.answers)
    if all(candidate == baseline for candidate in candidates):
        return other
    return worse if baseline else better


def _diff(reference: str | None, text: str) -> list[tuple[str, bool]]:
    """Split a text into pieces, each with whether it departs from the reference."""
    old, new = (re.findall(r"\w+|\s+|.", each) for each in (reference or "", text))
    if not old or max(len(old), len(new)) > _MAX_DIFF_TOKENS or normalize("".join(old)) == normalize(text):
        return [(text, False)]
    edits = SequenceMatcher(None, old, new).get_opcodes()
    return [("".join(new[start:end]), tag != "equal") for tag, _, _, start, end in edits if start < end]
