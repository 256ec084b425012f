"""Keeps batches, hands their lines out to the ingress replicas, and records each line's result once."""

import json
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from app.errors import InvalidRequest, LoadError, ModelUnavailable, NotFound
from app.registry.batches.lifecycle import BatchLifecycle
from app.registry.batches.records import IS_OPEN, Assignment, Batch, Line, LineId, LineResult
from app.registry.database import Database, cursor_position
from app.registry.files import FileStore

LEASE_S = 10.0  # an ingress replica that is silent for so long loses its lines to the others
MAX_OPEN_BATCHES = 1000  # of one key
# One ingress replica runs so many of one key's lines at once, and most of those wait for a slot.
_LINES_PER_KEY, _BATCHES_PER_KEY = 64, 16
_BYTES_PER_BATCH = 4 * 2**20
KEEP_ENDED_S = 30 * 86400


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
        self._files.check_room(batch.owner)
        with self._lock, self._database.write() as connection:
            batch.input_bytes = self._files.get(batch.owner, batch.input_file_id).bytes
            own = [each for each in _open(connection) if each.owner == batch.owner] + [batch]
            max_mib = self._files.max_mib  # the database has a copy of each one's input
            if len(own) > MAX_OPEN_BATCHES or sum(each.input_bytes for each in own) > max_mib * 2**20:
                limits = f"{MAX_OPEN_BATCHES:,} batches or {max_mib:g} MiB (`max_files_mib`)"
                raise InvalidRequest(f"This key's unfinished batches would be over the limit of {limits}.")
            self._database.space.check_room(batch.input_bytes)
            batch.write(connection)
            self.has_work = True

    def get(self, owner: str | None, batch_id: str) -> Batch:
        """Return a batch of `owner`'s. Here and below, None stands for any owner."""
        with self._database.read() as connection:
            return _owned(connection, owner, batch_id)

    def page(self, owner: str | None, after: str | None, limit: int) -> list[Batch]:
        """Return the batches that are older than the one with the id `after`, newest first."""
        with self._database.read() as connection:
            start = cursor_position(connection, "batches", after, "after")
            rows = connection.execute(
                """SELECT batch FROM batches
                WHERE owner = coalesce(:owner, owner) AND (:start IS NULL OR position < :start)
                ORDER BY position DESC LIMIT :limit""",
                {"owner": owner, "start": start, "limit": limit},
            )
            return [Batch.model_validate_json(row["batch"]) for row in rows]

    def cancel(self, owner: str | None, batch_id: str) -> Batch:
        """Stop a batch, unless it has ended. The results so far are kept."""
        with self._database.write(is_urgent=True) as connection:
            batch = _owned(connection, owner, batch_id)
            if batch.status in ("validating", "in_progress"):
                batch.enter("cancelling")
                batch.write(connection)
        return batch

    def advance(self) -> None:
        """Do the slow steps that any batch is waiting for, unless another thread is doing them."""
        if self._advancing.acquire(blocking=False):
            try:
                errors = []
                for batch in self._open():
                    try:
                        self._lifecycle.advance(batch)
                    except ModelUnavailable as error:  # a later batch may be the one that frees the disk
                        errors.append(error)
                self.scan()
                if errors:
                    raise errors[0]
            finally:
                self._advancing.release()

    def sweep(self) -> None:
        """Forget the batches that ended long ago, unless a file with their results is still there."""
        query = f"""FROM batches WHERE NOT {IS_OPEN} AND json_extract(batch, '$.entered_at.' || status) < ?
            AND NOT EXISTS (SELECT 1 FROM files WHERE files.owner IS NOT NULL AND files.id IN (
                json_extract(batch, '$.output_file_id'), json_extract(batch, '$.error_file_id')))"""
        before = (time.time() - KEEP_ENDED_S,)
        with self._database.read() as connection:  # a write would create the database
            is_due = connection.execute(f"SELECT 1 {query}", before).fetchone()
        if is_due:
            with self._database.write(is_urgent=True) as connection:
                connection.execute(f"DELETE {query}", before)

    def exchange(self, ingress: str, results: list[LineResult], running: dict[LineId, int]) -> Assignment:
        """Save an ingress replica's results, renew its lease on the running lines, and give it more.

        `running` has the size of each line that it is still at work on.
        """
        with self._lock:
            if results:
                with self._database.write() as connection:
                    self._save(connection, results)
            now = time.monotonic()
            self._leases = {key: lease for key, lease in self._leases.items() if lease[0] > now}
            self._leases[ingress] = now + LEASE_S, (own := set(running))
            leased = {line for _, lines in self._leases.values() for line in lines}
            with self._database.read() as connection:
                batches = [batch for batch in _open(connection) if batch.status == "in_progress"]
                lines = [
                    line
                    for batch, share in _shares(batches)
                    for line in _next_lines(connection, batch, share, running, leased)
                ]
            own.update(line.id for line in lines)
        return Assignment(lines, frozenset({batch for batch, _ in running} - {batch.id for batch in batches}))

    def _save(self, connection: sqlite3.Connection, results: list[LineResult]) -> None:
        """Save results, and cancel a batch that is over its owner's limit. Without room, it all waits."""
        for batch_id, own in groupby(sorted(results, key=lambda each: each.id), lambda each: each.id[0]):
            if (batch := Batch.read(connection, batch_id)).status != "in_progress":
                continue
            size_before = batch.result_bytes
            for result in own:
                is_first = connection.execute(
                    """UPDATE batch_lines SET outcome = ?, content = ?
                    WHERE batch = ? AND line = ? AND outcome = 'pending'""",
                    (result.outcome, result.content, *result.id),
                ).rowcount
                batch.count(result.outcome, is_first)
                batch.count("pending", -is_first)
                batch.result_bytes += is_first * len(result.content)
            self._database.space.check_room(batch.result_bytes - size_before)
            if not batch.counts["pending"]:
                batch.enter("finalizing")
            elif cause := self._lifecycle.quota_error(connection, batch):
                batch.error = cause
                batch.enter("cancelling")
            batch.write(connection)

    def _open(self) -> list[Batch]:
        with self._database.read() as connection:
            return _open(connection)


def _open(connection: sqlite3.Connection) -> list[Batch]:
    rows = connection.execute(f"SELECT batch FROM batches WHERE {IS_OPEN} ORDER BY position")
    return [Batch.model_validate_json(row["batch"]) for row in rows]


def _owned(connection: sqlite3.Connection, owner: str | None, batch_id: str) -> Batch:
    query = "SELECT 1 FROM batches WHERE id = ? AND owner = coalesce(?, owner)"
    if not connection.execute(query, (batch_id, owner)).fetchone():
        raise NotFound(f"There is no batch {batch_id[:100]!r}.")
    return Batch.read(connection, batch_id)


def _shares(batches: list[Batch]) -> Iterator[tuple[Batch, int]]:
    """Yield each key's oldest batches, with how many lines of each may run. None waits for another key's."""
    by_owner = defaultdict[str, list[Batch]](list)
    for batch in batches:
        by_owner[batch.owner].append(batch)
    for own in by_owner.values():
        oldest = own[:_BATCHES_PER_KEY]
        yield from ((batch, _LINES_PER_KEY // len(oldest)) for batch in oldest)


def _next_lines(
    connection: sqlite3.Connection, batch: Batch, share: int, running: dict[LineId, int], leased: set[LineId]
) -> Iterator[Line]:
    """Yield a batch's first lines that nobody runs, until the replica has its share."""
    sizes = [size for (batch_id, _), size in running.items() if batch_id == batch.id]
    query = "SELECT line FROM batch_lines WHERE batch = ? AND outcome = 'pending' ORDER BY line LIMIT ?"
    for [number] in connection.execute(query, (batch.id, len(leased) + share)).fetchall():
        if len(sizes) >= share or sum(sizes) > _BYTES_PER_BATCH:
            return
        if (line_id := (batch.id, number)) not in leased:
            query = "SELECT custom_id, content FROM batch_lines WHERE batch = ? AND line = ?"
            if row := connection.execute(f"{query} AND outcome = 'pending'", line_id).fetchone():
                sizes.append(len(row["content"]))
                yield Line(line_id, batch.owner, batch.caller, batch.endpoint, json.loads(row[0]), row[1])
