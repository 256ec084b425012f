"""Keeps batch jobs, hands their lines to the ingress replicas, and records each line's result once."""

import json
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import groupby

from app.errors import InvalidRequest, LoadError, ModelUnavailable, NotFound
from app.registry.batches.lifecycle import BatchLifecycle
from app.registry.batches.records import IS_OPEN, Assignment, BatchJob, Line, LineId, LineResult
from app.registry.database import Database, cursor_position
from app.registry.files import FileStore
from app.registry.usage import Usage, UsageKey, save_totals

LEASE_S = 10.0  # an ingress replica that is silent for so long loses its lines to the others
MAX_OPEN_BATCHES = 1000  # of one key
# The most lines and jobs of one key that an ingress replica runs at once. Most lines wait for a slot.
_LINES_PER_KEY, _JOBS_PER_KEY = 64, 16
_BYTES_PER_JOB = 4 * 2**20
KEEP_ENDED_S = 30 * 86400


class BatchStore:
    """Stores batch jobs, and leases their lines to the ingress replicas.

    A line is pending in the database until its first result is saved. Leases are kept only in memory, so
    after a crash a line may run again, but it never gets two results.
    """

    def __init__(self, database: Database, files: FileStore, max_line_mib: float) -> None:
        self._database, self._files = database, files
        self._lifecycle = BatchLifecycle(database, files, int(max_line_mib * 2**20))
        self._lock, self._advancing = threading.Lock(), threading.Lock()
        self._leases: dict[str, tuple[float, set[LineId]]] = {}  # their expiry and lines, by ingress replica
        self.has_work = False
        self.scan()

    def scan(self) -> None:
        """See whether any job is open. Another cluster's registry may share the database for a while."""
        with self._lock, suppress(LoadError):  # the next request reports a damaged database
            self.has_work = bool(self._open())

    def create(self, job: BatchJob) -> None:
        self._files.check_room(job.owner)
        with self._lock, self._database.write() as connection:
            job.input_bytes = self._files.get(job.owner, job.input_file_id).bytes
            own = [each for each in _open(connection) if each.owner == job.owner] + [job]
            max_mib = self._files.max_mib  # the database has a copy of each one's input
            if len(own) > MAX_OPEN_BATCHES or sum(each.input_bytes for each in own) > max_mib * 2**20:
                limits = f"{MAX_OPEN_BATCHES:,} batches or {max_mib:g} MiB (`max_files_mib`)"
                raise InvalidRequest(f"This key's unfinished batches would be over the limit of {limits}.")
            self._database.space.check_room(job.input_bytes)
            job.write(connection)
            self.has_work = True

    def get(self, owner: str | None, job_id: str) -> BatchJob:
        """Return a job of `owner`'s. Here and below, None stands for any owner."""
        with self._database.read() as connection:
            return _owned(connection, owner, job_id)

    def page(self, owner: str | None, after: str | None, limit: int) -> list[BatchJob]:
        """Return the jobs that are older than the one with the id `after`, newest first."""
        with self._database.read() as connection:
            start = cursor_position(connection, "batches", after, "after")
            rows = connection.execute(
                """SELECT batch FROM batches
                WHERE owner = coalesce(:owner, owner) AND (:start IS NULL OR position < :start)
                ORDER BY position DESC LIMIT :limit""",
                {"owner": owner, "start": start, "limit": limit},
            )
            return [BatchJob.model_validate_json(row["batch"]) for row in rows]

    def cancel(self, owner: str | None, job_id: str) -> BatchJob:
        """Stop a job, unless it has ended. The results so far are kept."""
        with self._database.write(is_urgent=True) as connection:
            job = _owned(connection, owner, job_id)
            if job.status in ("validating", "in_progress"):
                job.enter("cancelling")
                job.write(connection)
        return job

    def advance(self) -> None:
        """Do the slow steps that any job is waiting for, unless another thread is doing them."""
        if self._advancing.acquire(blocking=False):
            try:
                errors = []
                for job in self._open():
                    try:
                        self._lifecycle.advance(job)
                    except ModelUnavailable as error:  # a later job may be the one that frees the disk
                        errors.append(error)
                self.scan()
                if errors:
                    raise errors[0]
            finally:
                self._advancing.release()

    def sweep(self) -> None:
        """Forget the jobs that ended long ago, unless a file with their results is still there."""
        query = f"""FROM batches WHERE NOT {IS_OPEN} AND json_extract(batch, '$.entered_at.' || status) < ?
            AND NOT EXISTS (SELECT 1 FROM files WHERE files.owner IS NOT NULL AND files.id IN (
                json_extract(batch, '$.output_file_id'), json_extract(batch, '$.error_file_id')))"""
        before = (time.time() - KEEP_ENDED_S,)
        with self._database.read() as connection:  # a write would create the database
            is_due = connection.execute(f"SELECT 1 {query}", before).fetchone()
        if is_due:
            with self._database.write(is_urgent=True) as connection:
                connection.execute(f"DELETE {query}", before)

    def exchange(
        self,
        ingress: str,
        results: list[LineResult],
        running: dict[LineId, int],
        usage: Mapping[UsageKey, Usage] | None = None,
    ) -> Assignment:
        """Save an ingress replica's results, renew its lease on the running lines, and give it more.

        `running` has the size of each line that it is still at work on. Its `usage` is saved with the
        results, so that no crash leaves a finished line uncounted.
        """
        with self._lock:
            if results:
                with self._database.write() as connection:
                    self._save(connection, results)
                    save_totals(connection, usage or {})
            now = time.monotonic()
            self._leases = {key: lease for key, lease in self._leases.items() if lease[0] > now}
            self._leases[ingress] = now + LEASE_S, (own := set(running))
            leased = {line for _, lines in self._leases.values() for line in lines}
            with self._database.read() as connection:
                jobs = [job for job in _open(connection) if job.status == "in_progress"]
                lines = [
                    line
                    for job, share in _shares(jobs)
                    for line in _next_lines(connection, job, share, running, leased)
                ]
            own.update(line.id for line in lines)
        return Assignment(lines, frozenset({job for job, _ in running} - {job.id for job in jobs}))

    def _save(self, connection: sqlite3.Connection, results: list[LineResult]) -> None:
        """Save results, and cancel a job that is over its owner's limit. On a full disk, none is saved."""
        for job_id, own in groupby(sorted(results, key=lambda each: each.id), lambda each: each.id[0]):
            if (job := BatchJob.read(connection, job_id)).status != "in_progress":
                continue
            size_before = job.result_bytes
            for result in own:
                is_first = connection.execute(
                    """UPDATE batch_lines SET outcome = ?, content = ?
                    WHERE batch = ? AND line = ? AND outcome = 'pending'""",
                    (result.outcome, result.content, *result.id),
                ).rowcount
                job.count(result.outcome, is_first)
                job.count("pending", -is_first)
                job.result_bytes += is_first * len(result.content)
            self._database.space.check_room(job.result_bytes - size_before)
            if not job.counts["pending"]:
                job.enter("finalizing")
            elif cause := self._lifecycle.quota_error(connection, job):
                job.error = cause
                job.enter("cancelling")
            job.write(connection)

    def _open(self) -> list[BatchJob]:
        with self._database.read() as connection:
            return _open(connection)


def _open(connection: sqlite3.Connection) -> list[BatchJob]:
    rows = connection.execute(f"SELECT batch FROM batches WHERE {IS_OPEN} ORDER BY position")
    return [BatchJob.model_validate_json(row["batch"]) for row in rows]


def _owned(connection: sqlite3.Connection, owner: str | None, job_id: str) -> BatchJob:
    query = "SELECT 1 FROM batches WHERE id = ? AND owner = coalesce(?, owner)"
    if not connection.execute(query, (job_id, owner)).fetchone():
        raise NotFound(f"There is no batch {job_id[:100]!r}.")
    return BatchJob.read(connection, job_id)


def _shares(jobs: list[BatchJob]) -> Iterator[tuple[BatchJob, int]]:
    """Yield each key's oldest jobs, with how many lines of each may run. Keys have separate limits."""
    by_owner = defaultdict[str, list[BatchJob]](list)
    for job in jobs:
        by_owner[job.owner].append(job)
    for own in by_owner.values():
        oldest = own[:_JOBS_PER_KEY]
        yield from ((job, _LINES_PER_KEY // len(oldest)) for job in oldest)


def _next_lines(
    connection: sqlite3.Connection, job: BatchJob, share: int, running: dict[LineId, int], leased: set[LineId]
) -> Iterator[Line]:
    """Yield a job's first lines that nobody runs, until the replica has its share."""
    sizes = [size for (job_id, _), size in running.items() if job_id == job.id]
    query = "SELECT line FROM batch_lines WHERE batch = ? AND outcome = 'pending' ORDER BY line LIMIT ?"
    for [number] in connection.execute(query, (job.id, len(leased) + share)).fetchall():
        if len(sizes) >= share or sum(sizes) > _BYTES_PER_JOB:
            return
        if (line_id := (job.id, number)) not in leased:
            query = "SELECT custom_id, content FROM batch_lines WHERE batch = ? AND line = ?"
            if row := connection.execute(f"{query} AND outcome = 'pending'", line_id).fetchone():
                sizes.append(len(row["content"]))
                yield Line(line_id, job.owner, job.caller, job.endpoint, json.loads(row[0]), row[1])
