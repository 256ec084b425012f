"""The log of routers' decisions, and the labels that people give them."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from app.errors import InvalidRequest
from app.registry.database import Database, cursor_position

_LAST = 2**62  # a position after every row's


@dataclass(frozen=True)
class LoggedDecision:
    """What a router decided for one text."""

    id: str
    owner: str  # the id of the caller who sent the text
    router: str
    created: int
    text: str
    history: str
    features: tuple[float, ...]
    label: str
    confidence: float
    model: str | None  # of the route that was taken
    fell_back: bool  # whether it was too unsure to take the label's own route


class DecisionStore:
    """Keeps each router's newest decisions. One that has a label stays until the log is cleared."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def save(self, decisions: list[LoggedDecision], max_rows: Mapping[str, int]) -> None:
        """Add decisions, and keep only each router's newest `max_rows` without a label."""
        with self._database.write() as connection:
            connection.executemany(
                """INSERT OR IGNORE INTO decisions VALUES (NULL, :id, :owner, :router, :created, :text,
                    :history, :features, :label, :confidence, :model, :fell_back, NULL)""",
                [asdict(each) | {"features": json.dumps(each.features)} for each in decisions],
            )
            connection.executemany(
                """DELETE FROM decisions WHERE position IN (
                    SELECT position FROM decisions WHERE router = ? AND (feedback IS NULL) = 1
                    ORDER BY position DESC LIMIT -1 OFFSET ?)""",
                [(name, max_rows.get(name, 0)) for name in {each.router for each in decisions}],
            )

    def set_feedback(
        self, owner: str | None, decision_id: str, label: str | None, max_rows: Mapping[str, int]
    ) -> bool:
        """Label a decision of `owner`'s, or anyone's if that is None. Returns whether it is in the log."""
        with self._database.write() as connection:
            found = connection.execute(
                "SELECT router, feedback FROM decisions WHERE id = ? AND owner = coalesce(?, owner)",
                (decision_id, owner),
            ).fetchone()
            if found is None:
                return False
            router = found["router"]
            [labelled] = connection.execute(
                "SELECT count(*) FROM decisions WHERE router = ? AND (feedback IS NULL) = 0", (router,)
            ).fetchone()
            is_new = found["feedback"] is None and label is not None
            if owner and is_new and labelled >= max_rows.get(router, _LAST):
                raise InvalidRequest(
                    f"The log of '{router}' has {labelled} labels, which is its `max_rows`. "
                    "Export it and clear it, or raise the limit.",
                    "label",
                )
            connection.execute("UPDATE decisions SET feedback = ? WHERE id = ?", (label, decision_id))
        return True

    def newest(
        self, router: str | None, labelled: bool | None, before: str | None, limit: int
    ) -> list[dict[str, Any]]:
        """Return the decisions that came before the one with the id `before`, newest first."""
        with self._database.read() as connection:
            start = cursor_position(connection, "decisions", before, "before")
            rows = connection.execute(
                """SELECT id, router, created, text, label, confidence, model, fell_back, feedback
                FROM decisions
                WHERE router = coalesce(:router, router)
                    AND (:labelled IS NULL OR (feedback IS NOT NULL) = :labelled)
                    AND (:start IS NULL OR position < :start)
                ORDER BY position DESC LIMIT :limit""",
                {"router": router, "labelled": labelled, "start": start, "limit": limit},
            )
            return [dict(row) | {"fell_back": bool(row["fell_back"])} for row in rows]

    def labelled(self, router: str, after: int, limit: int) -> list[dict[str, Any]]:
        """Return the labelled decisions whose position is past `after`, oldest first."""
        with self._database.read() as connection:
            rows = connection.execute(
                """SELECT position, text, history, features, feedback FROM decisions
                WHERE router = ? AND (feedback IS NULL) = 0 AND position > ? ORDER BY position LIMIT ?""",
                (router, after, limit),
            )
            return [dict(row) | {"features": json.loads(row["features"])} for row in rows]

    def clear(self, router: str) -> int:
        """Delete a router's decisions and their labels, and return how many there were."""
        with self._database.write(is_urgent=True) as connection:
            return connection.execute("DELETE FROM decisions WHERE router = ?", (router,)).rowcount
