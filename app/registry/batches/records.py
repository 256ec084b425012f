"""A batch job and its lines, as they are saved and as they pass between storage and the ingress."""

import sqlite3
import time
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import pydantic_core
from pydantic import BaseModel

Status = Literal[
    "validating", "in_progress", "finalizing", "cancelling", "completed", "cancelled", "expired", "failed"
]
Outcome = Literal["pending", "completed", "failed"]
IS_OPEN = "status IN ('validating', 'in_progress', 'finalizing', 'cancelling')"
LineId = tuple[str, int]  # a job's id, and a line's number in its file


class BatchJob(BaseModel):
    """A job of the Batch API, with its progress. Each line of its input file is one offline request."""

    id: str
    owner: str  # the id of the caller who made it
    caller: str  # their name, for the usage figures
    input_file_id: str
    endpoint: str
    completion_window: str
    created_at: int
    expires_at: int
    metadata: dict[str, Any] | None = None
    output_ttl_s: int | None = None
    status: Status = "validating"
    entered_at: dict[Status, int] = {}  # when it entered each status after the first
    counts: dict[Outcome, int] = {}  # of its lines
    input_bytes: int = 0
    result_bytes: int = 0  # of the lines that have ended
    written: dict[str, int] = {}  # the size so far of each file of results, by kind
    lines_read: int | None = 0  # of the input file; None once all are in the database
    output_file_id: str | None = None
    error_file_id: str | None = None
    error: str | None = None  # why the whole job failed, or why the server cancelled it

    @classmethod
    def read(cls, connection: sqlite3.Connection, job_id: str) -> Self:
        [content] = connection.execute("SELECT batch FROM batches WHERE id = ?", (job_id,)).fetchone()
        return cls.model_validate_json(content)

    def write(self, connection: sqlite3.Connection) -> None:
        connection.execute(
            """INSERT INTO batches VALUES (NULL, ?, ?, ?, ?)
            ON CONFLICT (id) DO UPDATE SET status = excluded.status, batch = excluded.batch""",
            (self.id, self.owner, self.status, self.model_dump_json()),
        )

    def enter(self, status: Status) -> None:
        self.status, self.entered_at[status] = status, int(time.time())

    def count(self, outcome: Outcome, lines: int = 1) -> None:
        self.counts[outcome] = self.counts.get(outcome, 0) + lines


@dataclass(frozen=True)
class Line:
    """A request of a job, which an ingress replica is to run."""

    id: LineId
    owner: str
    caller: str
    endpoint: str
    custom_id: Any
    body: bytes


@dataclass(frozen=True)
class LineResult:
    """How a line ended, with what is written for it to the output file or the error file."""

    id: LineId
    outcome: Outcome
    content: bytes


@dataclass(frozen=True)
class Assignment:
    """Storage's answer to an ingress replica that asks for work."""

    lines: list[Line] = field(default_factory=list)
    stopped: frozenset[str] = frozenset()  # the jobs whose lines it must stop running


def result_bytes(connection: sqlite3.Connection, job: BatchJob) -> int:
    """Return the size of the results of `job` and its owner's other open jobs."""
    [others] = connection.execute(
        f"""SELECT total(json_extract(batch, '$.result_bytes')) FROM batches
        WHERE {IS_OPEN} AND owner = ? AND id != ?""",
        (job.owner, job.id),
    ).fetchone()
    return int(others) + job.result_bytes


def pending_versions(connection: sqlite3.Connection, name: str) -> frozenset[str]:
    """Return the versions of `name` that unanswered lines ask for, such as `sql@2`."""
    rows = connection.execute(
        """SELECT DISTINCT json_extract(CAST(content AS TEXT), '$.model') FROM batch_lines
        WHERE outcome = 'pending' AND instr(content, ?)""",
        (f'"{name}@'.encode(),),
    )
    return frozenset(row[0] for row in rows)


def result_line(custom_id: Any, response: Any = None, error: tuple[str, str] | None = None) -> bytes:
    """Return a line of an output file or an error file. `error` is a code and a message."""
    details = error and {"code": error[0], "message": error[1]}
    row = {
        "id": f"batch_req_{uuid.uuid4().hex}",
        "custom_id": custom_id,
        "response": response,
        "error": details,
    }
    return pydantic_core.to_json(row) + b"\n"
