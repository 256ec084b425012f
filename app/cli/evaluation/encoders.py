"""What the evaluations of classifiers and of retrieval share: their files, requests and checks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from app.cli.connection import Connection
from app.cli.evaluation.client import post_with_retries
from app.cli.evaluation.dataset import check_size, column_key
from app.config import unversioned
from app.sources.records import RecordSchema, on_line, open_records

T = TypeVar("T")
Columns = Mapping[str, tuple[str, ...]]  # the names that each field's column may have, in order of preference
METRICS = ("accuracy", "f1", "recall", "ndcg")
_BATCH_SIZE = 64
_ROUNDING = 1e-9  # lets a change that equals the tolerance pass


@dataclass(frozen=True)
class EncoderScores:
    """One model's results."""

    model: str
    fingerprint: str | None
    metrics: dict[str, float]  # in percent
    notes: list[str] = field(default_factory=list)  # for the terminal
    details: dict[str, Any] = field(default_factory=dict)  # for JSON


class EncoderClient:
    """Sends requests to one model. All go to the weights that answered the first, even through an alias."""

    def __init__(self, server: Connection, name: str, kind: str | None, retries: int) -> None:
        self.name, self.kind, self._server, self._retries = name, kind, server, retries
        self.fingerprint: str | None = None

    def post(self, path: str, body: dict[str, Any]) -> Any:
        pin = {"X-Model-Fingerprint": self.fingerprint} if self.fingerprint else None
        body = {"model": self.name, "truncate": True} | body
        reply = post_with_retries(self._server, self._retries, path, body, pin)
        self.fingerprint = reply.headers.get("X-Model-Fingerprint")
        return reply.body


def kinds_of(server: Connection, names: list[str]) -> list[str | None]:
    """Return each model's kind, if the server lists it. A router that has no routes is a classifier."""
    cards = {card["id"]: card for card in server.request("GET", "/v1/models").get("data", ())}

    def kind_of(name: str) -> str | None:
        card = cards.get(name) or cards.get(unversioned(name)) or {}
        if card.get("kind") == "router" and (router := server.status()["models"].get(name)):
            return "router" if router["routing"].get("default") else "classifier"
        return kind_of(next(iter(card["targets"]))) if card.get("targets") else card.get("kind")

    return list(map(kind_of, names))


def read_rows(
    path: Path, required: Columns, optional: Columns, parse: Callable[[dict[str, Any]], T], limit: int | None
) -> list[T]:
    """Parse each row's fields, or raise a LoadError that names the line and the cause."""

    def select(row: Mapping[str, Any]) -> dict[str, Any]:
        keys = {column_key(name): name for name in row}
        found = {
            field: [keys[key] for key in map(column_key, names) if key in keys]
            for field, names in {**required, **optional}.items()
        }
        return {field: row[names[0]] for field, names in found.items() if names}

    usual = tuple(names[0] for names in required.values())
    wanted = f"'{usual[0]}' and '{usual[1]}' (or those given as --prompt-column and --expected-column)"
    schema = RecordSchema(
        "evaluation", lambda names: required.keys() <= select(dict.fromkeys(names)).keys(), wanted, usual
    )
    check_size(path)
    rows = []
    with open_records(path, schema) as records:
        for line, fields in islice(records, limit):
            with on_line(line):
                rows.append(parse(select(fields)))
        if not rows:
            raise ValueError("it has no rows.")
    return rows


def in_batches(items: list[T], description: str) -> Iterator[list[T]]:
    """Yield the inputs of each request, under a progress bar."""
    for start in tqdm(
        range(0, len(items), _BATCH_SIZE), description, unit="batch", leave=False, disable=None
    ):
        yield items[start : start + _BATCH_SIZE]


def find_regressions(results: list[EncoderScores], tolerances: Mapping[str, float]) -> Iterator[str]:
    """Yield a sentence for each metric in which a model is worse than the first, beyond its tolerance."""
    baseline, *others = results
    for result in others:
        for name, value in result.metrics.items():
            if baseline.metrics[name] - value > tolerances.get(name.partition("@")[0], 0) + _ROUNDING:
                figures = f"{value:.2f}% against {baseline.metrics[name]:.2f}%"
                yield f"{result.model} has a worse {name} than {baseline.model}: {figures}."
