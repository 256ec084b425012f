"""The requests and tokens of each key, model and day."""

import sqlite3
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

from app.registry.database import Database

UsageKey = tuple[str, str, str, str]  # the day in UTC, the key's name, the model, and the ingress replica


@dataclass(frozen=True)
class Usage:
    """An amount of use. `cached_tokens` is a part of `prompt_tokens`."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.requests + other.requests,
            self.prompt_tokens + other.prompt_tokens,
            self.cached_tokens + other.cached_tokens,
            self.completion_tokens + other.completion_tokens,
        )


class UsageStore:
    """Keeps each ingress replica's running totals apart, so that saving them twice counts them once."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def save(self, totals: Mapping[UsageKey, Usage]) -> None:
        with self._database.write(is_urgent=True) as connection:
            save_totals(connection, totals)

    def query(self, since: str, until: str, key: str | None, model: str | None) -> list[dict[str, Any]]:
        """Return a row for each day from `since` to `until`, both included, and each key and model."""
        with self._database.read() as connection:
            rows = connection.execute(
                """SELECT key, model, day, sum(requests) AS requests, sum(prompt_tokens) AS prompt_tokens,
                    sum(cached_tokens) AS cached_tokens, sum(completion_tokens) AS completion_tokens
                FROM usage
                WHERE day BETWEEN ? AND ? AND key = coalesce(?, key) AND model = coalesce(?, model)
                GROUP BY day, key, model ORDER BY day, key, model""",
                (since, until, key, model),
            )
            return list(map(dict, rows))


def save_totals(connection: sqlite3.Connection, totals: Mapping[UsageKey, Usage]) -> None:
    connection.executemany(
        """INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
            requests = max(requests, excluded.requests),
            prompt_tokens = max(prompt_tokens, excluded.prompt_tokens),
            cached_tokens = max(cached_tokens, excluded.cached_tokens),
            completion_tokens = max(completion_tokens, excluded.completion_tokens)""",
        [(*key, *astuple(usage)) for key, usage in totals.items()],
    )
