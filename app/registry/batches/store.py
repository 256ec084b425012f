"""Keeps batches, hands their lines out to the ingress replicas, and records each line's result once."""

import json
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice

from app.errors import InvalidRequest, LoadError, NotFound
from app.registry.batches.lifecycle import BatchLifecycle
from app.registry.batches.records import Assignment, Batch, Line, LineId, LineResult
from app.registry.database import Database
from app.registry.files import FileStore

LEASE_S = 10.0  # an ingress replica that is silent for so long loses its lines to the others
MAX_OPEN_BATCHES = 1000  # of one key
_MAX_ASSIGNED_BYTES = 4 * 2**20  # in one answer
_OPEN = "status IN ('validating', 'in_progress', 'finalizing', 'cancelling')"


class BatchStore:
    """The registry's side of batches.

    A line is pending in the database until its result is saved, and only its first result is. Which
    replica runs it is kept in memory alone, so after a crash a line may run again but is never doubled.
    """

    def __init__(self, database: Database, files: FileStore, max_line_mib: float) -> None:
        self._database, self._files = database, files
        self._lifecycle = BatchLifecycle(database, files, int(max_line_mib * 2**20))
        self._lock, self._advancing = threading.Lock(), threading.Lock()
        self._leases: dict[str, tuple[float, set[LineId]]] = {}  # their expiry and lines, by ingress replica
        self.has_work = False
        self.scan()

    def scan(self) -> None:
        """See whether any batch is open. Another cluster's registry may share the database for a while."""
        with self._lock, suppress(LoadError):  # a request will report it
            self.has_work = bool(self._open())

    def create(self, batch: Batch) -> None:
        self._files.get(batch.owner, batch.input_file_id)
        self._files.check_room(batch.owner)
        with self._lock, self._database.write() as connection:
            query = f"SELECT count(*) FROM batches WHERE {_OPEN} AND owner = ?"
            if connection.execute(query, (batch.owner,)).fetchone()[0] >= MAX_OPEN_BATCHES:
                raise InvalidRequest(
                    f"This key has {MAX_OPEN_BATCHES} unfinished batches, which is the limit."
                )
            batch.write(connection)
            self.has_work = True

    def get(self, owner: str, batch_id: str) -> Batch:
        with self._database.read() as connection:
            return _owned(connection, owner, batch_id)

    def page(self, owner: str, after: str | None, limit: int) -> list[Batch]:
        """Return the batches that are older than the one with the id `after`, newest first."""
        with self._database.read() as connection:
            rows = connection.execute(
                """SELECT batch FROM batches
                WHERE owner = ? AND coalesce(position < (SELECT position FROM batches WHERE id = ?), 1)
                ORDER BY position DESC LIMIT ?""",
                (owner, after, limit),
            )
            return [Batch.model_validate_json(row["batch"]) for row in rows]

    def cancel(self, owner: str, batch_id: str) -> Batch:
        """Stop a batch, unless it has ended. The results so far are kept."""
        with self._database.write() as connection:
            batch = _owned(connection, owner, batch_id)
            if batch.status in ("validating", "in_progress"):
                batch.enter("cancelling")
                batch.write(connection)
        return batch

    def advance(self) -> None:
        """Do the slow steps that any batch is waiting for, unless another thread is doing them."""
        if self._advancing.acquire(blocking=False):
            try:
                for batch in self._open():
                    self._lifecycle.advance(batch)
                self.scan()
            finally:
                self._advancing.release()

    def exchange(
        self, ingress: str, results: list[LineResult], running: set[LineId], wanted: int
    ) -> Assignment:
        """Save an ingress replica's results, renew its lease on the `running` lines, and give it more."""
        with self._lock:
            if results:
                with self._database.write() as connection:
                    _save(connection, results)
            now = time.monotonic()
            self._leases = {key: lease for key, lease in self._leases.items() if lease[0] > now}
            self._leases[ingress] = now + LEASE_S, (own := set(running))
            leased = {line for _, lines in self._leases.values() for line in lines}
            batches = [batch for batch in self._open() if batch.status == "in_progress"]
            with self._database.read() as connection:
                lines = list(islice(_next_lines(connection, batches, leased), wanted))
            own.update(line.id for line in lines)
        return Assignment(lines, frozenset({batch for batch, _ in running} - {batch.id for batch in batches}))

    def _open(self) -> list[Batch]:
        with self._database.read() as connection:
            rows = connection.execute(f"SELECT batch FROM batches WHERE {_OPEN} ORDER BY position")
            return [Batch.model_validate_json(row["batch"]) for row in rows]


def _owned(connection: sqlite3.Connection, owner: str, batch_id: str) -> Batch:
    if not connection.execute(
        "SELECT 1 FROM batches WHERE id = ? AND owner = ?", (batch_id, owner)
    ).fetchone():
        raise NotFound(f"There is no batch {batch_id[:100]!r}.")
    return Batch.read(connection, batch_id)


def _save(connection: sqlite3.Connection, results: list[LineResult]) -> None:
    for batch_id, own in groupby(sorted(results, key=lambda result: result.id), lambda result: result.id[0]):
        if (batch := Batch.read(connection, batch_id)).status != "in_progress":
            continue
        for result in own:
            is_first = connection.execute(
                """UPDATE batch_lines SET outcome = ?, content = ?
                WHERE batch = ? AND line = ? AND outcome = 'pending'""",
                (result.outcome, result.content, *result.id),
            ).rowcount
            batch.count(result.outcome, is_first)
            batch.count("pending", -is_first)
        if not batch.counts["pending"]:
            batch.enter("finalizing")
        batch.write(connection)


def _next_lines(connection: sqlite3.Connection, batches: list[Batch], leased: set[LineId]) -> Iterator[Line]:
    """Yield lines that nobody runs, each from the key and then the batch that has the fewest running."""
    by_batch = Counter(batch_id for batch_id, _ in leased)
    by_owner = Counter[str]()
    for batch in batches:
        by_owner[batch.owner] += by_batch[batch.id]
    pending, size = {batch.id: _pending(connection, batch, leased) for batch in batches}, 0
    while size < _MAX_ASSIGNED_BYTES and (left := [batch for batch in batches if batch.id in pending]):
        batch = min(left, key=lambda batch: (by_owner[batch.owner], by_batch[batch.id]))
        if line := next(pending[batch.id], None):
            by_owner[batch.owner] += 1
            by_batch[batch.id] += 1
            size += len(line.body)
            yield line
        else:
            del pending[batch.id]


def _pending(connection: sqlite3.Connection, batch: Batch, leased: set[LineId]) -> Iterator[Line]:
    query = "SELECT line FROM batch_lines WHERE batch = ? AND outcome = 'pending' ORDER BY line LIMIT ?"
    for [number] in connection.execute(query, (batch.id, len(leased) + 1000)).fetchall():
        if (line_id := (batch.id, number)) not in leased:
            query = "SELECT custom_id, content FROM batch_lines WHERE batch = ? AND line = ?"
            if row := connection.execute(f"{query} AND outcome = 'pending'", line_id).fetchone():
                yield Line(line_id, batch.owner, batch.caller, batch.endpoint, json.loads(row[0]), row[1])
