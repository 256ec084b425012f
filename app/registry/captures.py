"""Captured traffic, which is routers' decisions and chats' answers, and the feedback that people give it."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

from app.config import CaptureLimits
from app.errors import InvalidRequest, NotFound
from app.registry.database import Database, cursor_position

CaptureKind = Literal["decision", "completion"]
T = TypeVar("T")
# A transaction's journal is larger than what it deletes, and must fit in a full disk's reserve.
_BATCH_ROWS, _BATCH_BYTES = 500, 4 * 2**20
_PAGE_BYTES = 8 * 2**20  # a page ends with the capture that takes it past this
# With the `+`, SQLite walks the table in order, and does not sort whole captures that it found by the index.
_MATCHES = """+kind = :kind AND owner = coalesce(:owner, owner)
    AND (:reviewed IS NULL OR (feedback IS NOT NULL) = :reviewed)
    AND (:name IS NULL OR name = :name OR :name IN (SELECT value FROM json_each(tags, '$.names')))
    AND NOT EXISTS (
        SELECT key, value FROM json_each(:metadata)
        EXCEPT SELECT key, value FROM json_each(tags, '$.metadata')
    )"""


@dataclass(frozen=True)
class Capture:
    """What a model was given and what it made of that, each as JSON."""

    id: str
    kind: CaptureKind
    name: str  # of the router, the model or the adapter, without a version. Each name has its own limits
    owner: str  # the id of the caller who sent it
    created: int
    input: str
    output: str
    limits: CaptureLimits
    tags: str = "{}"  # what else it can be found by: other `names`, and the client's `metadata`

    @cached_property
    def bytes(self) -> int:
        return sum(len(part.encode()) for part in (self.input, self.output, self.tags))


class StoredCapture(NamedTuple):
    """A capture as it is read back, with its JSON parsed."""

    cursor: str | int
    id: str
    name: str
    created: int
    tags: dict[str, Any]
    input: dict[str, Any]
    output: dict[str, Any]
    feedback: dict[str, Any] | None


@dataclass(frozen=True)
class CaptureQuery:
    """A choice of captures. A field that is None matches all."""

    kind: CaptureKind
    owner: str | None = None
    name: str | None = None
    id: str | None = None
    reviewed: bool | None = None  # whether they have feedback
    metadata: dict[str, str] = field(default_factory=dict)

    def where(self) -> tuple[str, dict[str, Any]]:
        """Return the SQL condition and its parameters."""
        condition = _MATCHES if self.id is None else f"id = :id AND {_MATCHES}"
        return condition, asdict(self) | {"metadata": json.dumps(self.metadata)}


class CaptureStore:
    """Keeps each name's newest captures. One that has feedback stays until it is deleted."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def save(self, captures: list[Capture]) -> None:
        with self._database.write() as connection:
            self._database.space.check_room(sum(each.bytes for each in captures))
            connection.executemany(
                """INSERT OR IGNORE INTO captures (id, kind, name, owner, created, bytes, tags, input, output)
                VALUES (:id, :kind, :name, :owner, :created, :bytes, :tags, :input, :output)""",
                [vars(each) | {"bytes": each.bytes} for each in captures],
            )
            for (kind, name), limits in {(each.kind, each.name): each.limits for each in captures}.items():
                _evict(connection, kind, name, limits)

    def page(
        self, query: CaptureQuery, limit: int, after: str | int | None = None, oldest_first: bool = False
    ) -> tuple[list[StoredCapture], bool]:
        """Return the captures after the one with this id or `cursor`, and whether there are more.

        Completions' ids sort by time, so their listing can go on after one that has been deleted.
        """
        (condition, values), (beyond, order) = query.where(), (">", "ASC") if oldest_first else ("<", "DESC")
        key = "id" if query.kind == "completion" else "position"
        with self._database.read() as connection:
            if key == "position" and isinstance(after, str):
                after = cursor_position(connection, "captures", after, "before")
            start = "" if after is None else f"AND {key} {beyond} :after"
            rows = connection.execute(
                f"SELECT {key} AS cursor, * FROM captures WHERE {condition} {start} ORDER BY {key} {order}",
                values | {"after": after},
            )
            page: list[StoredCapture] = []
            room = _PAGE_BYTES
            for row in rows:
                if len(page) == limit or room < 0:
                    return page, True
                page.append(_parse(row))
                room -= row["bytes"]
        return page, False

    def set_feedback(
        self, capture_id: str, feedback: dict[str, Any] | None, limits: CaptureLimits | None
    ) -> None:
        """Give a capture feedback, change it, or take it back. Without `limits`, any number may have some."""
        text = feedback and json.dumps(feedback)
        with self._database.write() as connection:
            earlier = connection.execute(
                "SELECT feedback FROM captures WHERE id = ?", (capture_id,)
            ).fetchone()
            if earlier is None:
                raise NotFound(f"{capture_id!r} has just been dropped or deleted.")
            connection.execute(
                """UPDATE captures SET feedback = :text,
                    bytes = bytes - coalesce(length(feedback), 0) + coalesce(length(:text), 0)
                WHERE id = :id""",
                {"text": text, "id": capture_id},
            )
            name, rows, size = connection.execute(
                """SELECT name, count(*), total(bytes) FROM captures WHERE (feedback IS NULL) = 0
                AND (kind, name) = (SELECT kind, name FROM captures WHERE id = ?)""",
                (capture_id,),
            ).fetchone()
            is_new, is_longer = not earlier[0], len(text or "") > len(earlier[0] or "")
            if feedback and limits and limits.is_exceeded(rows if is_new else 0, size if is_longer else 0):
                raise InvalidRequest(
                    f"'{name}' has as much feedback as its `max_rows` or `max_mib` allows. "
                    "Export it and clear it, or raise the limit."
                )

    def set_metadata(self, capture_id: str, metadata: dict[str, Any]) -> None:
        tags = "json_set(tags, '$.metadata', json(:metadata))"
        with self._database.write() as connection:
            connection.execute(
                f"""UPDATE captures SET tags = {tags},
                    bytes = bytes - length(CAST(tags AS BLOB)) + length(CAST({tags} AS BLOB))
                WHERE id = :id""",
                {"metadata": json.dumps(metadata, ensure_ascii=False), "id": capture_id},
            )

    def delete(self, query: CaptureQuery) -> int:
        """Delete captures with their feedback, and return how many there were."""
        (condition, values), deleted = query.where(), 0
        with self._database.read() as connection:
            found = connection.execute(f"SELECT id, bytes FROM captures WHERE {condition}", values).fetchall()
        for batch in in_batches(found, lambda row: row["bytes"]):
            with self._database.write(is_urgent=True) as connection:
                deleted += connection.executemany(  # one may have got feedback meanwhile
                    f"DELETE FROM captures WHERE id = :id AND {_MATCHES}",
                    [values | {"id": row["id"]} for row in batch],
                ).rowcount
        return deleted


def in_batches(captures: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Yield captures in order, in as many at a time as one transaction should write or delete."""
    batch, size = list[T](), 0
    for capture in captures:
        size += size_of(capture)
        if batch and (size > _BATCH_BYTES or len(batch) == _BATCH_ROWS):
            yield batch
            batch, size = [], size_of(capture)
        batch.append(capture)
    if batch:
        yield batch


def _evict(connection: sqlite3.Connection, kind: str, name: str, limits: CaptureLimits) -> None:
    """Drop captures without feedback down to the limits: each time the oldest of the owner who has most."""
    unreviewed = "FROM captures WHERE kind = ? AND name = ? AND (feedback IS NULL) = 1"
    totals = connection.execute(
        f"SELECT owner, count(*), sum(bytes) {unreviewed} GROUP BY owner", (kind, name)
    )
    rows, sizes = dict[str, int](), dict[str, int]()
    for owner, count, size in totals:
        rows[owner], sizes[owner] = count, size
    while limits.is_exceeded(sum(rows.values()), sum(sizes.values())):
        shares = rows if sum(rows.values()) > limits.max_rows else sizes
        owner = max(shares, key=shares.__getitem__)
        oldest = f"SELECT position, bytes {unreviewed} AND owner = ? ORDER BY position LIMIT 1"
        position, size = connection.execute(oldest, (kind, name, owner)).fetchone()
        connection.execute("DELETE FROM captures WHERE position = ?", (position,))
        rows[owner] -= 1
        sizes[owner] -= size


def _parse(row: sqlite3.Row) -> StoredCapture:
    parts = (json.loads(row[key] or "null") for key in ("tags", "input", "output", "feedback"))
    return StoredCapture(row["cursor"], row["id"], row["name"], row["created"], *parts)
