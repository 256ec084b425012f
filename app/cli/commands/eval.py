"""`roundhouse eval`: compares models on a file of prompts and answers, of labelled texts, or of queries."""

import argparse
import json
import math
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from app.cli.arguments import add_columns, add_url, between
from app.cli.terminal import escape_controls, format_table, print_note
from app.errors import ConfigError, LoadError, RemoteError

if TYPE_CHECKING:
    from app.cli.connection import Connection
    from app.cli.evaluation.dataset import ChatExample
    from app.cli.evaluation.report import Report

REGRESSION = 3  # an exit code: 1 means that the models could not be compared, and 2 is argparse's
REPORT = Path("eval-report.html")
TASKS = ("chat", "classification", "retrieval")
_CHAT_OPTIONS = ("system", "max_tokens", "min_exact_match", "report")


def configure(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, between(1, sys.maxsize, int)
    add("file", type=Path, metavar="FILE", help="CSV, TSV, JSON or JSON Lines: prompts and expected answers")
    add(
        "models",
        nargs="+",
        metavar="MODEL",
        help="a model, adapter, version or alias; the first is the baseline",
    )
    add_url(parser)
    add("--task", choices=TASKS, help="default: that of the first model")
    add_columns(parser)
    add("--limit", type=positive, metavar="N", help="use only the first N rows")
    add("--system", metavar="TEXT", help="a system prompt for the rows that have none")
    add("--temperature", type=between(0, 2), default=0, help="default: %(default)s")
    add("--max-tokens", type=positive, metavar="N", help="of each answer (default: the model's limit)")
    add("--concurrency", type=between(1, 256, int), default=1, metavar="N", help="rows at once (default: 1)")
    add("--retries", type=between(0, 100, int), default=6, metavar="N", help="of a request (default: 6)")
    add("--report", type=Path, metavar="PATH", help=f"of chats (default: {REPORT})")
    add("--json", action="store_true", help="print the metrics and every answer as JSON")
    add = parser.add_argument_group(f"checks for CI, which exit with {REGRESSION} if they fail").add_argument
    add("--fail-on-regression", action="store_true", help="no model may be worse than the baseline")
    add(
        "--tolerance",
        type=_parse_tolerance,
        action="append",
        default=[],
        metavar="METRIC=AMOUNT",
        help="how much worse exact_match, valid_json, accuracy, f1, recall or ndcg (points), loss (nats) or "
        "latency (percent) may be; implies --fail-on-regression",
    )
    add("--min-exact-match", type=between(0, 100), metavar="PERCENT", help="of each model but a baseline")


def run(arguments: argparse.Namespace) -> None:
    """Compare models of a running server on a file of prompts, labelled texts or queries."""
    from app.cli.connection import Connection
    from app.cli.evaluation.encoders import METRICS, kinds_of

    compares = arguments.fail_on_regression or bool(arguments.tolerance)
    if compares and len(arguments.models) < 2:
        raise ConfigError("A regression needs two models. Name the baseline first, or use --min-exact-match.")
    server, kinds = Connection(arguments.url), []
    with suppress(RemoteError):  # a problem of the file is reported first, and this one by the next request
        kinds = kinds_of(server, arguments.models)
    task = arguments.task or _usual_task(kinds[0] if kinds else None, arguments)
    for name, _ in arguments.tolerance:
        if (name in METRICS) == (task == "chat") or (name in METRICS[:2]) != (task == "classification"):
            raise ConfigError(f"--tolerance names {name}, which is no metric of {task}.")
    if task == "chat":
        _compare_chats(arguments, server, compares)
    else:
        _compare_encoders(arguments, server, compares, task, kinds or kinds_of(server, arguments.models))


def _usual_task(kind: str | None, arguments: argparse.Namespace) -> str:
    from app.cli.evaluation.retrieval import read_queries

    if kind == "reranker":  # it may be a classifier of pairs or of texts too
        with suppress(LoadError):
            read_queries(arguments.file, arguments.prompt_column, arguments.expected_column, limit=1)
            return "retrieval"
    return {"embedder": "retrieval", "reranker": "classification", "classifier": "classification"}.get(
        kind or "", "chat"
    )


def _compare_encoders(
    arguments: argparse.Namespace, server: "Connection", compares: bool, task: str, kinds: list[str | None]
) -> None:
    from app.cli.evaluation.classification import read_labelled, score_classifier
    from app.cli.evaluation.encoders import EncoderClient, find_regressions
    from app.cli.evaluation.retrieval import choose_candidates, read_queries, score_retriever

    if option := next((name for name in _CHAT_OPTIONS if getattr(arguments, name) is not None), None):
        raise ConfigError(f"--{option.replace('_', '-')} is only for chats, and this evaluates {task}.")
    clients = [
        EncoderClient(server, *each, arguments.retries) for each in zip(arguments.models, kinds, strict=True)
    ]
    source = arguments.file, arguments.prompt_column, arguments.expected_column, arguments.limit
    if task == "classification":
        examples = read_labelled(*source)
        print_note(f"Rows: {len(examples)}, with {len({example.label for example in examples})} labels.")
        results = [score_classifier(client, examples) for client in clients]
    else:
        queries = read_queries(*source)
        candidates = choose_candidates(queries, "reranker" in kinds)
        print_note(
            f"Queries: {len(queries)}, each with up to {max(map(len, candidates.values()))} documents."
        )
        results = [score_retriever(client, queries, candidates) for client in clients]

    regressions = list(find_regressions(results, dict(arguments.tolerance))) if compares else []
    if arguments.json:
        models = [
            {"model": each.model, "fingerprint": each.fingerprint, **each.metrics, **each.details}
            for each in results
        ]
        print(
            json.dumps(
                {"file": arguments.file.name, "task": task, "models": models, "regressions": regressions},
                indent=2,
            )
        )
    else:
        rows = [[each.model, *(f"{value:.1f}%" for value in each.metrics.values())] for each in results]
        print(format_table([["MODEL", *map(str.upper, results[0].metrics)], *rows]), end="\n\n")
        for line in (*(f"{each.model}: {note}" for each in results for note in each.notes), *regressions):
            print(escape_controls(line))
    if regressions:
        sys.exit(REGRESSION)
    if compares:
        print_note("The checks passed.")


def _compare_chats(arguments: argparse.Namespace, server: "Connection", compares: bool) -> None:
    from app.cli.evaluation.client import ModelClient
    from app.cli.evaluation.dataset import read_dataset
    from app.cli.evaluation.metrics import find_regressions, find_shortfalls, summarize
    from app.cli.evaluation.report import Report
    from app.cli.evaluation.runner import run_examples

    has_checks, path = compares or arguments.min_exact_match is not None, arguments.report or REPORT
    examples = read_dataset(
        arguments.file, arguments.prompt_column, arguments.expected_column, arguments.system, arguments.limit
    )
    _check_report_path(path, arguments.file)
    # Without expected answers, only valid JSON and latency can be compared, and only if the user says so.
    needs_expected = arguments.min_exact_match is not None or (compares and not arguments.tolerance)
    _describe_examples(examples, needs_expected)

    sampling = {"temperature": arguments.temperature, "max_tokens": arguments.max_tokens}
    clients = [ModelClient(server, name, sampling, arguments.retries) for name in arguments.models]
    results = run_examples(clients, examples, arguments.concurrency)
    summaries = summarize(results)
    regressions = list(find_regressions(results, dict(arguments.tolerance))) if compares else []
    regressions += find_shortfalls(summaries, arguments.min_exact_match or 0)

    report = Report(arguments.file.name, results, summaries, regressions)
    _publish(report, path, arguments.json)
    _exit_on_failure(report, has_checks)
    if has_checks:
        print_note("The checks passed.")


def _parse_tolerance(text: str) -> tuple[str, float]:
    from app.cli.evaluation import encoders, metrics

    known = (*metrics.METRICS, *encoders.METRICS)
    name, _, amount = text.partition("=")
    try:
        if (name := name.replace("-", "_")) in known:
            return name, between(0, math.inf)(amount.removesuffix("%") if name != "loss" else amount)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' should be one of {', '.join(known)}, then = and a number")


def _check_report_path(report: Path, source: Path) -> None:
    """Check that the report can be written, before a long run begins."""
    try:
        if report.exists() and report.samefile(source):
            raise ConfigError(f"--report would overwrite {source}. Give it another path.")
        report.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"The report cannot be written to {report}: {error.strerror}.") from None
    if report.is_dir() or not os.access(report if report.exists() else report.parent, os.W_OK):
        raise ConfigError(f"The report cannot be written to {report}. Give --report the path of a file.")


def _describe_examples(examples: "list[ChatExample]", needs_expected: bool) -> None:
    """Say which columns were used, so that a wrong guess shows before the run."""
    columns = dict.fromkeys(column for example in examples for column in example.columns)
    num_expected = sum(example.expected is not None for example in examples)
    hint = "" if num_expected else " If a column holds them, name it with --expected-column."
    if needs_expected and not num_expected:
        raise ConfigError(f"The checks need expected answers, and the file has none.{hint}")
    print_note(
        f"Rows: {len(examples)}, {num_expected} with an expected answer. Columns: {', '.join(columns)}.{hint}"
    )


def _publish(report: "Report", path: Path, as_json: bool) -> None:
    """Print the results, and then write the page, so that a full disk does not lose them."""
    if as_json:
        print(json.dumps(report.to_json(), indent=2))
    else:
        header, *rows = report.table()
        print(format_table([[*map(str.upper, header)], *rows]), end="\n\n")
        for line in (*report.warnings(), *report.regressions):
            print(escape_controls(line))
    try:
        path.write_text(report.to_html(), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise ConfigError(f"The report cannot be written to {path}: {error.strerror}.") from None
    print_note(f"{len(report.differing_rows())} of {len(report.run.rows)} rows differ. See {path}.")


def _exit_on_failure(report: "Report", has_checks: bool) -> None:
    if report.run.interrupted:
        raise KeyboardInterrupt
    if report.run.stop_reason:
        raise RemoteError(report.run.stop_reason)
    for summary in report.summaries:
        if summary.failed == len(report.run.rows):
            raise RemoteError(f"'{summary.model}' failed on every row.")
    # A row that the server lost counts as wrong, which in the baseline could hide a regression.
    if has_checks and any(answer.is_outage for row in report.run.rows for answer in row.answers):
        raise RemoteError("The server failed on some rows, so the checks prove nothing. Run them again.")
    if report.regressions:
        sys.exit(REGRESSION)
