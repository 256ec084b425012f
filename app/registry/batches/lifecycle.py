"""The slow steps of a batch job: reading its input file at the start, and writing its results at the end."""

import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from app.registry.batches.input_file import MAX_LINES, InputLine, UnusableFile, read_lines
from app.registry.batches.records import BatchJob, Outcome, Status, result_bytes, result_line
from app.registry.database import Database
from app.registry.files import FileStore
from app.sources.digests import fingerprint
from app.sources.folders import sync

# One transaction handles no more than this, so that other writers never wait long and memory stays flat.
_PAGE_LINES, _PAGE_BYTES = 1000, 4 * 2**20
_ROW_BYTES, _JOURNAL_BYTES_PER_ROW = 512, 2**14  # a row's overhead in the database and in its journal
_NOT_RUN = {
    "cancelled": ("batch_cancelled", "The batch was cancelled before this request had been answered."),
    "expired": ("batch_expired", "The completion window ended before this request had been answered."),
}


class BatchLifecycle:
    """Takes a job to its next status. A step that a crash cuts short is taken up again later."""

    def __init__(self, database: Database, files: FileStore, max_line_bytes: int) -> None:
        self._database, self._files, self._max_line_bytes = database, files, max_line_bytes

    def advance(self, job: BatchJob) -> None:
        if job.lines_read is not None:  # a cancelled job is read too, so that its error file is complete
            if cause := job.error or self._validate(job):
                self._fail(job.id, cause)
            self._files.delete_content_if_unused(job.input_file_id)
        elif job.status in ("cancelling", "finalizing"):
            while self._move_results(job.id):
                pass
        elif time.time() > job.expires_at:
            with self._editing(job.id) as (_, job):
                if job.status == "in_progress":
                    job.enter("finalizing")

    def quota_error(self, connection: sqlite3.Connection, job: BatchJob) -> str | None:
        """Return why a job cannot go on, if its owner's files and results are over their limit."""
        if self._files.has_room(connection, job.owner, result_bytes(connection, job)):
            return None
        limit = f"{self._files.max_mib:g} MiB (`max_files_mib`)"
        return f"This key's files and its batches' results have reached the limit of {limit}."

    @contextmanager
    def _editing(self, job_id: str) -> Iterator[tuple[sqlite3.Connection, BatchJob]]:
        with self._database.write(is_urgent=True) as connection:
            yield connection, (job := BatchJob.read(connection, job_id))
            job.write(connection)

    def _validate(self, job: BatchJob) -> str | None:
        """Copy the input's lines into the database, and return the cause if the job must fail."""
        path, skip = self._files.folder / job.input_file_id, job.lines_read or 0
        try:
            for page in _pages(read_lines(path, job.endpoint, self._max_line_bytes, skip)):
                if page[-1].number > MAX_LINES:
                    return f"The input file is over the limit of {MAX_LINES:,} lines."
                if not self._database.space.has_room(sum(len(line.body) + _ROW_BYTES for line in page)):
                    return "The server's disk has no room for the batch's requests."
                with self._editing(job.id) as (connection, job):
                    if job.lines_read is None or job.error or job.lines_read >= page[0].number:
                        return None  # another registry is at work on it
                    for line in page:
                        _insert(connection, job, line)
                    if cause := self.quota_error(connection, job):
                        return cause
        except UnusableFile as error:
            return str(error)
        except OSError as error:
            return f"The input file cannot be read: {error.strerror}."
        if not job.counts:
            return "The input file is empty."
        with self._editing(job.id) as (_, job):
            if not job.error:
                job.lines_read = None
                if job.status == "validating":
                    job.enter("in_progress" if job.counts.get("pending") else "finalizing")
        return None

    def _fail(self, job_id: str, cause: str) -> None:
        while True:
            with self._editing(job_id) as (connection, job):
                if job.lines_read is None:
                    return
                job.error = cause
                if not self._take_rows(connection, job):
                    job.counts, job.lines_read = {}, None
                    job.enter("failed")

    def _move_results(self, job_id: str) -> bool:
        """Move some lines from the database to the output file and the error file. False once none is left.

        The database shrinks as the files grow, so a job can end on a full disk.
        """
        with self._editing(job_id) as (connection, job):
            if job.status not in ("cancelling", "finalizing"):
                return False
            ending: Status = "expired" if job.counts.get("pending") else "completed"
            ending = "cancelled" if job.status == "cancelling" else ending
            rows, contents = self._take_rows(connection, job), defaultdict[str, list[bytes]](list)
            for row in rows:
                content = row["content"]
                if row["outcome"] == "pending":
                    code, message = _NOT_RUN[ending]
                    content = result_line(json.loads(row["custom_id"]), error=(code, job.error or message))
                contents["output" if row["outcome"] == "completed" else "error"].append(content)
            for kind, lines in contents.items():
                self._append(job, kind, b"".join(lines))
            if not rows:
                job.output_file_id = self._keep(connection, job, "output")
                job.error_file_id = self._keep(connection, job, "error")
                job.count("failed", job.counts.pop("pending", 0))
                job.enter(ending)
        return bool(rows)

    def _take_rows(self, connection: sqlite3.Connection, job: BatchJob) -> list[sqlite3.Row]:
        """Delete and return a job's first lines, but only as many as the disk's reserve can journal."""
        rows: list[sqlite3.Row] = []
        room = self._database.space.reserve_bytes
        with closing(connection.cursor()) as cursor:
            query = "SELECT * FROM batch_lines WHERE batch = ? ORDER BY line LIMIT ?"
            for row in cursor.execute(query, (job.id, _PAGE_LINES)):
                room -= 4 * len(row["content"]) + _JOURNAL_BYTES_PER_ROW
                if rows and room < 0:
                    break
                rows.append(row)
        if rows:
            connection.execute(
                "DELETE FROM batch_lines WHERE batch = ? AND line <= ?", (job.id, rows[-1]["line"])
            )
        return rows

    def _append(self, job: BatchJob, kind: str, content: bytes) -> None:
        self._files.folder.mkdir(exist_ok=True)
        path, size = self._result_path(job, kind), job.written.get(kind, 0)
        with path.open("r+b" if size else "wb") as file:
            file.seek(size)  # overwrite anything that a failed transaction left after this
            file.write(content)
            job.written[kind] = file.truncate()
        sync(path, *([] if size else [path.parent]))

    def _keep(self, connection: sqlite3.Connection, job: BatchJob, kind: str) -> str | None:
        if kind not in job.written:
            return None
        path, name = self._result_path(job, kind), f"{job.id}_{kind}.jsonl"
        return self._files.add(connection, job.owner, path, name, "batch_output", job.output_ttl_s).id

    def _result_path(self, job: BatchJob, kind: str) -> Path:
        """The file's id follows from the job's, so that it is found again after a crash."""
        return self._files.folder / f"file-{fingerprint([], job.id, kind)}"


def _pages(lines: Iterator[InputLine]) -> Iterator[list[InputLine]]:
    page, size = [], 0
    for line in lines:
        page.append(line)
        size += len(line.body)
        if len(page) == _PAGE_LINES or size > _PAGE_BYTES:
            yield page
            page, size = [], 0
    if page:
        yield page


def _insert(connection: sqlite3.Connection, job: BatchJob, line: InputLine) -> None:
    custom_id, problem = json.dumps(line.custom_id), line.problem
    if not problem:
        query = "SELECT line FROM batch_lines WHERE batch = ? AND custom_id = ? LIMIT 1"
        if first := connection.execute(query, (job.id, custom_id)).fetchone():
            problem = f"Its 'custom_id' is also that of line {first['line']}."
    outcome: Outcome = "failed" if problem else "pending"
    error = ("invalid_request", f"Line {line.number}: {problem}")
    content = result_line(line.custom_id, error=error) if problem else line.body
    connection.execute(
        "INSERT INTO batch_lines VALUES (?, ?, ?, ?, ?)", (job.id, line.number, custom_id, outcome, content)
    )
    job.count(outcome)
    job.result_bytes += len(content) if problem else 0
    job.lines_read = line.number
