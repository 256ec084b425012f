"""The changes that admin routes have made, as they are saved in the database."""

import sqlite3
import uuid
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from app.config import Config, Routing
from app.config.spec import Body
from app.errors import LoadError
from app.registry.catalog import AdapterEntry, AliasWeights, History, TeamKey, Version
from app.registry.database import Database

# Earlier releases saved the state in this file. It is read until the first change, which moves all of it.
_JSON_FILE = "registry.json"


def saved_revision(connection: sqlite3.Connection) -> str | None:
    """Return a value that changes whenever the state is saved."""
    row = connection.execute("SELECT revision FROM catalog").fetchone()
    return row["revision"] if row else None


class LiveModel(BaseModel):
    """A model that an admin route has added, replaced or removed."""

    body: Body | None  # None: it was removed
    revisions: dict[str, str | None] = {}
    replaces: Body | None = None  # what the config said about its name at that time


class SavedState(BaseModel):
    """The changes that admin routes have made on top of the config."""

    model_config = ConfigDict(extra="forbid")

    # Format 2 has `models`, and the base of each adapter and version, which the registry adds to format 1.
    format: Literal[1, 2] = 2
    models: dict[str, LiveModel] = {}
    adapters: dict[str, AdapterEntry] = {}
    # Adapters of the config or a folder, hidden while they have this digest.
    removed: dict[str, str | None] = {}
    aliases: dict[str, AliasWeights | None] = {}  # None hides one of the config's
    loads: dict[str, int] = {}
    unloaded: set[str] = set()
    routing: dict[str, Routing] = {}
    histories: dict[str, History] = {}  # by adapter or router
    last_versions: dict[str, int] = {}  # kept after a removal, so that no number names two sets of weights
    keys: dict[str, TeamKey] = {}  # by name
    power_percents: dict[str, int] = {}

    @classmethod
    def read(cls, database: Database, connection: sqlite3.Connection) -> Self:
        if row := connection.execute("SELECT state FROM catalog").fetchone():
            return cls._parse(row["state"], database.path)
        path = database.folder / _JSON_FILE
        try:
            return cls._parse(path.read_bytes(), path)
        except FileNotFoundError:
            return cls()
        except OSError as error:
            raise LoadError(f"Cannot read {path}: {error.strerror}.") from error

    def write(self, connection: sqlite3.Connection) -> str:
        """Replace the saved state, and return its new revision."""
        self.format, revision = 2, uuid.uuid4().hex
        connection.execute("REPLACE INTO catalog VALUES (0, ?, ?)", (revision, self.model_dump_json()))
        return revision

    @property
    def versions(self) -> list[Version]:
        return [version for history in self.histories.values() for version in history.versions.values()]

    @property
    def digests(self) -> set[str]:
        """The digests of all pushed versions, which are the names of their folders."""
        return {version.digest for version in self.versions}

    def route_targets(self, config: Config) -> dict[str, set[str]]:
        return {name: self.routing.get(name, router).targets for name, router in config.routers.items()}

    @classmethod
    def _parse(cls, content: str | bytes, path: Path) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            problem = error.errors()[0]
            raise LoadError(
                f"{path} is damaged, or from a later release, and was left as it is. "
                f"{'.'.join(map(str, problem['loc'])) or 'The file'}: {problem['msg']}."
            ) from None
