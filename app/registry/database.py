"""The SQLite file in `state_dir`, which holds everything that the registry saves but for large files."""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path

from app.errors import InvalidRequest, LoadError, ModelUnavailable
from app.registry.disk_space import DiskSpace

FORMAT = 2  # SQLite's `user_version`
WRITE_LOCK = "write.lock"
_BUSY_TIMEOUT_S = 20

_CAPTURE_TABLE = (
    # The large columns come last, so that a search does not read them.
    """CREATE TABLE captures (
        position INTEGER PRIMARY KEY, id TEXT UNIQUE, kind TEXT, name TEXT, owner TEXT, created INTEGER,
        bytes INTEGER, tags TEXT, feedback TEXT, input TEXT, output TEXT
    )""",
    "CREATE INDEX captures_by_name ON captures (kind, name, feedback IS NULL, owner, position, bytes)",
)
# Format 1 had a table of routers' decisions in the place of `captures`.
_DECISIONS_AS_CAPTURES = """SELECT
    position, id, 'decision' AS kind, router AS name, owner, created,
    length(CAST(text || history || features AS BLOB)) AS bytes, '{}' AS tags,
    CASE WHEN feedback IS NOT NULL THEN json_object('label', feedback) END AS feedback,
    json_object('text', text, 'history', history, 'features', json(features)) AS input,
    json_object(
        'label', label, 'confidence', json(lower(quote(confidence))), 'model', model,
        'fell_back', json(CASE WHEN fell_back THEN 'true' ELSE 'false' END)
    ) AS output
    FROM decisions"""
_MIGRATION = (*_CAPTURE_TABLE, f"INSERT INTO captures {_DECISIONS_AS_CAPTURES}", "DROP TABLE decisions")
_TABLES = (
    "CREATE TABLE catalog (id INTEGER PRIMARY KEY, revision TEXT NOT NULL, state TEXT NOT NULL)",
    """CREATE TABLE usage (
        day TEXT, key TEXT, model TEXT, ingress TEXT,
        requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER, completion_tokens INTEGER,
        PRIMARY KEY (day, key, model, ingress)
    ) WITHOUT ROWID""",
    *_CAPTURE_TABLE,
    """CREATE TABLE files (
        position INTEGER PRIMARY KEY, id TEXT UNIQUE, owner TEXT, filename TEXT, purpose TEXT,
        bytes INTEGER, created_at INTEGER, expires_at INTEGER
    )""",
    """CREATE TABLE batches (
        position INTEGER PRIMARY KEY, id TEXT UNIQUE, owner TEXT, status TEXT, batch TEXT
    )""",
    "CREATE INDEX batches_by_status ON batches (status)",
    """CREATE TABLE batch_lines (
        batch TEXT, line INTEGER, custom_id TEXT, outcome TEXT, content BLOB, PRIMARY KEY (batch, line)
    )""",
    "CREATE INDEX batch_lines_by_id ON batch_lines (batch, custom_id)",
    "CREATE INDEX batch_lines_by_outcome ON batch_lines (batch, outcome, line)",
    "CREATE TABLE selections (owner TEXT PRIMARY KEY, selection BLOB NOT NULL)",
)


class Database:
    """Opens transactions on `state.db`, from any thread or process. The first write creates or migrates it.

    It keeps SQLite's rollback journal, because a write-ahead log does not work on shared storage.
    """

    def __init__(self, state_dir: Path) -> None:
        self.folder, self.path = state_dir, state_dir / "state.db"
        self.space = DiskSpace(state_dir)
        self._writing = threading.Lock()

    @contextmanager
    def read(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection to read from. Before the first write, its tables are empty."""
        try:
            if os.path.isfile(self.path):  # noqa: PTH113  (it never raises)
                with self._connect(self.path) as connection:
                    connection.execute("BEGIN")  # so that no migration comes between this check and the reads
                    if found := self._format(connection):
                        if found < FORMAT:
                            connection.execute(f"CREATE TEMP VIEW captures AS {_DECISIONS_AS_CAPTURES}")
                        yield connection
                        return
            with self._connect(":memory:") as connection:
                _set_up(connection, _TABLES)
                yield connection
        except sqlite3.Error as error:
            raise LoadError(f"Cannot read {self.path}, which was left as it is: {error}.") from error

    @contextmanager
    def write(self, is_urgent: bool = False) -> Iterator[sqlite3.Connection]:
        """Yield the only writing connection. The block is saved durably and as a whole, or not at all.

        An urgent write works on a full disk. It must free space, or be small and important.
        """
        with (
            self.write_errors(),
            self.write_lock(),
            self.space.lend_reserve() if is_urgent else nullcontext(),
        ):
            if not self.path.exists():
                self.path.touch(mode=0o600)
            with self._connect(self.path) as connection:
                if not self._format(connection):
                    connection.execute("PRAGMA auto_vacuum = FULL")  # a finished batch gives its space back
                connection.execute("PRAGMA secure_delete = FAST")  # so that deleted text leaves the file
                connection.execute("BEGIN IMMEDIATE")
                if (found := self._format(connection)) < FORMAT:
                    _set_up(connection, _MIGRATION if found else _TABLES)
                yield connection
                connection.execute("COMMIT")

    def fill_reserve(self) -> None:
        """Set room aside for urgent writes, once there is a database."""
        with suppress(OSError):
            if self.path.exists():
                with self.write_lock():
                    self.space.fill_reserve()

    @contextmanager
    def write_lock(self) -> Iterator[None]:
        """Wait for other threads and processes. SQLite's writers poll for its lock, so one could starve."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (path := self.folder / WRITE_LOCK).touch(mode=0o600)
        with self._writing, path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    @contextmanager
    def write_errors(self) -> Iterator[None]:
        """Turn a failure to write under `state_dir` into an error for the client."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or error
            raise ModelUnavailable(f"Nothing was changed: cannot write to {self.folder}: {cause}.") from error

    @staticmethod
    def _connect(path: Path | str) -> "closing[sqlite3.Connection]":
        connection = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S, isolation_level=None)
        connection.row_factory = sqlite3.Row
        return closing(connection)

    def _format(self, connection: sqlite3.Connection) -> int:
        """Return the file's format, or 0 if it has no tables yet."""
        [found] = connection.execute("PRAGMA user_version").fetchone()
        if not 0 <= found <= FORMAT:
            raise LoadError(
                f"{self.path} has format {found}, from a later release, and was left as it is. "
                f"This release reads format {FORMAT}."
            )
        return int(found)


def cursor_position(connection: sqlite3.Connection, table: str, cursor: str | None, param: str) -> int | None:
    """Return the position of the row whose id ended a listing's last page, or None for the first page."""
    if not cursor:
        return None
    if row := connection.execute(f"SELECT position FROM {table} WHERE id = ?", (cursor,)).fetchone():
        return int(row["position"])
    raise InvalidRequest(
        f"{cursor[:100]!r} is not among the {table}. List them again without '{param}'.", param
    )


def _set_up(connection: sqlite3.Connection, statements: tuple[str, ...]) -> None:
    for statement in (*statements, f"PRAGMA user_version = {FORMAT}"):
        connection.execute(statement)
