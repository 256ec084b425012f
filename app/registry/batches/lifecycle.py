"""The slow steps of a batch: reading its input file at the start, and writing its results at the end."""

import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from app.registry.batches.input_file import MAX_LINES, InputLine, UnusableFile, read_lines
from app.registry.batches.records import Batch, Outcome, Status, result_bytes, result_line
from app.registry.database import Database
from app.registry.files import FileStore
from app.sources.digests import fingerprint
from app.sources.folders import sync

# One transaction handles no more than this, so that other writers never wait long and memory stays flat.
_PAGE_LINES, _PAGE_BYTES = 1000, 4 * 2**20
_ROW_BYTES, _JOURNAL_BYTES_PER_ROW = 512, 2**14  # beside its content. Each index may have a page to save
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
            if cause := batch.error or self._validate(batch):
                self._fail(batch.id, cause)
            self._files.delete_content_if_unused(batch.input_file_id)
        elif batch.status in ("cancelling", "finalizing"):
            while self._move_results(batch.id):
                pass
        elif time.time() > batch.expires_at:
            with self._editing(batch.id) as (_, batch):
                if batch.status == "in_progress":
                    batch.enter("finalizing")

    def quota_error(self, connection: sqlite3.Connection, batch: Batch) -> str | None:
        """Return why a batch cannot go on, if its owner's files and results are over their limit."""
        if self._files.has_room(connection, batch.owner, result_bytes(connection, batch)):
            return None
        limit = f"{self._files.max_mib:g} MiB (`max_files_mib`)"
        return f"This key's files and its batches' results have reached the limit of {limit}."

    @contextmanager
    def _editing(self, batch_id: str) -> Iterator[tuple[sqlite3.Connection, Batch]]:
        with self._database.write(is_urgent=True) as connection:
            yield connection, (batch := Batch.read(connection, batch_id))
            batch.write(connection)

    def _validate(self, batch: Batch) -> str | None:
        """Copy the input's lines into the database, and return the cause if the batch must fail."""
        path, skip = self._files.folder / batch.input_file_id, batch.lines_read or 0
        try:
            for page in _pages(read_lines(path, batch.endpoint, self._max_line_bytes, skip)):
                if page[-1].number > MAX_LINES:
                    return f"The input file is over the limit of {MAX_LINES:,} lines."
                if not self._database.space.has_room(sum(len(line.body) + _ROW_BYTES for line in page)):
                    return "The server's disk has no room for the batch's requests."
                with self._editing(batch.id) as (connection, batch):
                    if batch.lines_read is None or batch.error or batch.lines_read >= page[0].number:
                        return None  # another registry is at work on it
                    for line in page:
                        _insert(connection, batch, line)
                    if cause := self.quota_error(connection, batch):
                        return cause
        except UnusableFile as error:
            return str(error)
        except OSError as error:
            return f"The input file cannot be read: {error.strerror}."
        if not batch.counts:
            return "The input file is empty."
        with self._editing(batch.id) as (_, batch):
            if not batch.error:
                batch.lines_read = None
                if batch.status == "validating":
                    batch.enter("in_progress" if batch.counts.get("pending") else "finalizing")
        return None

    def _fail(self, batch_id: str, cause: str) -> None:
        while True:
            with self._editing(batch_id) as (connection, batch):
                if batch.lines_read is None:
                    return
                batch.error = cause
                if not self._take_rows(connection, batch):
                    batch.counts, batch.lines_read = {}, None
                    batch.enter("failed")

    def _move_results(self, batch_id: str) -> bool:
        """Move some lines from the database to the output file and the error file. False once none is left.

        The database shrinks as the files grow, so a batch can end on a full disk.
        """
        with self._editing(batch_id) as (connection, batch):
            if batch.status not in ("cancelling", "finalizing"):
                return False
            ending: Status = "expired" if batch.counts.get("pending") else "completed"
            ending = "cancelled" if batch.status == "cancelling" else ending
            rows, contents = self._take_rows(connection, batch), defaultdict[str, list[bytes]](list)
            for row in rows:
                content = row["content"]
                if row["outcome"] == "pending":
                    code, message = _NOT_RUN[ending]
                    content = result_line(json.loads(row["custom_id"]), error=(code, batch.error or message))
                contents["output" if row["outcome"] == "completed" else "error"].append(content)
            for kind, lines in contents.items():
                self._append(batch, kind, b"".join(lines))
            if not rows:
                batch.output_file_id = self._keep(connection, batch, "output")
                batch.error_file_id = self._keep(connection, batch, "error")
                batch.count("failed", batch.counts.pop("pending", 0))
                batch.enter(ending)
        return bool(rows)

    def _take_rows(self, connection: sqlite3.Connection, batch: Batch) -> list[sqlite3.Row]:
        """Delete and return a batch's first lines: so few that the disk's reserve can hold their journal."""
        rows: list[sqlite3.Row] = []
        room = self._database.space.reserve_bytes
        with closing(connection.cursor()) as cursor:
            query = "SELECT * FROM batch_lines WHERE batch = ? ORDER BY line LIMIT ?"
            for row in cursor.execute(query, (batch.id, _PAGE_LINES)):
                room -= 4 * len(row["content"]) + _JOURNAL_BYTES_PER_ROW
                if rows and room < 0:
                    break
                rows.append(row)
        if rows:
            connection.execute(
                "DELETE FROM batch_lines WHERE batch = ? AND line <= ?", (batch.id, rows[-1]["line"])
            )
        return rows

    def _append(self, batch: Batch, kind: str, content: bytes) -> None:
        self._files.folder.mkdir(exist_ok=True)
        path, size = self._result_path(batch, kind), batch.written.get(kind, 0)
        with path.open("r+b" if size else "wb") as file:
            file.seek(size)  # what follows is from a transaction that failed
            file.write(content)
            batch.written[kind] = file.truncate()
        sync(path, *([] if size else [path.parent]))

    def _keep(self, connection: sqlite3.Connection, batch: Batch, kind: str) -> str | None:
        if kind not in batch.written:
            return None
        path, name = self._result_path(batch, kind), f"{batch.id}_{kind}.jsonl"
        return self._files.add(connection, batch.owner, path, name, "batch_output", batch.output_ttl_s).id

    def _result_path(self, batch: Batch, kind: str) -> Path:
        """The file's id follows from the batch's, so that it is found again after a crash."""
        return self._files.folder / f"file-{fingerprint([], batch.id, kind)}"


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
    batch.result_bytes += len(content) if problem else 0
    batch.lines_read = line.number
