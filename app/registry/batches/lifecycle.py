"""The slow steps of a batch: reading its input file at the start, and writing its results at the end."""

import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from app.registry.batches.input_file import MAX_LINES, InputLine, UnusableFile, read_lines
from app.registry.batches.records import Batch, Outcome, Status, result_line
from app.registry.database import Database
from app.registry.files import FileStore

# One transaction handles no more than this, so that other writers never wait long and memory stays flat.
_PAGE_LINES, _PAGE_BYTES = 1000, 4 * 2**20
_NOT_RUN = {
    "cancelled": ("batch_cancelled", "The batch was cancelled before this request had been answered."),
    "expired": ("batch_expired", "The completion window ended before this request had been answered."),
}


class BatchLifecycle:
    """Takes a batch to its next status. A step that a crash cuts short is taken up again later."""

    def __init__(self, database: Database, files: FileStore, max_line_bytes: int) -> None:
        self._database, self._files, self._max_line_bytes = database, files, max_line_bytes

    def advance(self, batch: Batch) -> None:
        if batch.lines_read is not None:  # also if it was cancelled meanwhile, so that no line goes unnamed
            self._validate(batch)
            self._files.delete_content_if_unused(batch.input_file_id)
        elif batch.status == "cancelling":
            self._finish(batch, "cancelled")
        elif batch.status == "finalizing":
            self._finish(batch, "expired" if batch.counts.get("pending") else "completed")
        elif time.time() > batch.expires_at:
            with self._editing(batch.id) as (_, batch):
                if batch.status == "in_progress":
                    batch.enter("finalizing")

    @contextmanager
    def _editing(self, batch_id: str) -> Iterator[tuple[sqlite3.Connection, Batch]]:
        with self._database.write() as connection:
            yield connection, (batch := Batch.read(connection, batch_id))
            batch.write(connection)

    def _validate(self, batch: Batch) -> None:
        """Copy the input's lines into the database, after which the file may be deleted."""
        path, skip = self._files.folder / batch.input_file_id, batch.lines_read or 0
        try:
            for page in _pages(read_lines(path, batch.endpoint, self._max_line_bytes, skip)):
                if page[-1].number > MAX_LINES:
                    self._fail(batch.id, f"The input file is over the limit of {MAX_LINES:,} lines.")
                    return
                with self._editing(batch.id) as (connection, batch):
                    if batch.lines_read is None or batch.lines_read >= page[0].number:
                        return  # another registry is at work on it
                    for line in page:
                        _insert(connection, batch, line)
        except UnusableFile as error:
            self._fail(batch.id, str(error))
            return
        except OSError as error:
            self._fail(batch.id, f"The input file cannot be read: {error.strerror}.")
            return
        if not batch.counts:
            self._fail(batch.id, "The input file is empty.")
            return
        with self._editing(batch.id) as (_, batch):
            batch.lines_read = None
            if batch.status == "validating":
                batch.enter("in_progress" if batch.counts.get("pending") else "finalizing")

    def _fail(self, batch_id: str, cause: str) -> None:
        with self._editing(batch_id) as (connection, batch):
            if batch.lines_read is not None:
                batch.error, batch.counts, batch.lines_read = cause, {}, None
                _close(connection, batch, "failed")

    def _finish(self, batch: Batch, status: Status) -> None:
        """Write the output file and the error file, each in the order of the input."""
        output, errors = (self._files.folder / f".{batch.id}.{os.getpid()}.{end}" for end in ("out", "err"))
        with self._database.write_errors():
            self._files.folder.mkdir(exist_ok=True)
            for stale in self._files.folder.glob(f".{batch.id}.*"):
                stale.unlink()
            with output.open("wb") as completed, errors.open("wb") as failed:
                for row in self._rows(batch.id):
                    content = row["content"]
                    if row["outcome"] == "pending":
                        content = result_line(json.loads(row["custom_id"]), error=_NOT_RUN[status])
                    (completed if row["outcome"] == "completed" else failed).write(content)
                for file in (completed, failed):
                    file.flush()
                    os.fsync(file.fileno())
            with self._database.write() as connection:
                if Batch.read(connection, batch.id).status == batch.status:
                    batch.output_file_id = self._keep(connection, batch, output, "output")
                    batch.error_file_id = self._keep(connection, batch, errors, "error")
                    batch.count("failed", batch.counts.pop("pending", 0))
                    _close(connection, batch, status)
            for path in (output, errors):
                path.unlink(missing_ok=True)

    def _keep(self, connection: sqlite3.Connection, batch: Batch, path: Path, kind: str) -> str | None:
        if not path.stat().st_size:
            return None
        name = f"{batch.id}_{kind}.jsonl"
        return self._files.add(connection, batch.owner, path, name, "batch_output", batch.output_ttl_s).id

    def _rows(self, batch_id: str) -> Iterator[sqlite3.Row]:
        after = 0
        while True:
            with self._database.read() as connection:
                rows = connection.execute(
                    "SELECT * FROM batch_lines WHERE batch = ? AND line > ? ORDER BY line LIMIT 100",
                    (batch_id, after),
                ).fetchall()
            if not rows:
                return
            yield from rows
            after = rows[-1]["line"]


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


def _insert(connection: sqlite3.Connection, batch: Batch, line: InputLine) -> None:
    custom_id, problem = json.dumps(line.custom_id), line.problem
    if not problem:
        query = "SELECT line FROM batch_lines WHERE batch = ? AND custom_id = ? LIMIT 1"
        if first := connection.execute(query, (batch.id, custom_id)).fetchone():
            problem = f"Its 'custom_id' is also that of line {first['line']}."
    outcome: Outcome = "failed" if problem else "pending"
    error = ("invalid_request", f"Line {line.number}: {problem}")
    content = result_line(line.custom_id, error=error) if problem else line.body
    connection.execute(
        "INSERT INTO batch_lines VALUES (?, ?, ?, ?, ?)", (batch.id, line.number, custom_id, outcome, content)
    )
    batch.count(outcome)
    batch.lines_read = line.number


def _close(connection: sqlite3.Connection, batch: Batch, status: Status) -> None:
    connection.execute("DELETE FROM batch_lines WHERE batch = ?", (batch.id,))
    batch.enter(status)
    batch.write(connection)
