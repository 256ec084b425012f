"""The models that each gRPC caller has selected with `LoadModel`."""

import sqlite3
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from app.registry.database import Database


@dataclass
class LoadedName:
    """A name that a caller has loaded."""

    name: str
    kind: str  # `generator` also stands for a router or a remote model
    by_localai: bool  # LocalAI expects a model to stay when it loads another
    ref_count: int  # the loads that each wait for a `Free` of their own


@dataclass
class Selection:
    """One caller's loaded models, oldest first.

    A `Free` need not say which model it is for, so all of them stay until every counted load has had one.
    """

    models: list[LoadedName] = field(default_factory=list)
    unnamed_frees: int = 0

    @property
    def ref_count(self) -> int:
        return sum(model.ref_count for model in self.models) - self.unnamed_frees

    def find(self, name: str) -> LoadedName | None:
        return next((model for model in self.models if model.name == name), None)

    def add(self, model: LoadedName) -> None:
        if earlier := self.find(model.name):
            self.models.remove(earlier)
            model.by_localai |= earlier.by_localai
            model.ref_count += earlier.ref_count
        self.models.append(model)

    def free(self, name: str | None) -> None:
        if name is None:
            self.unnamed_frees += 1
        elif model := self.find(name):
            model.ref_count -= 1
            if model.ref_count <= 0:
                self.models.remove(model)
        if self.unnamed_frees and self.ref_count <= 0:
            self.models, self.unnamed_frees = [], 0


_SELECTION = TypeAdapter(Selection)


class SelectionStore:
    """Saves each caller's selection, because LocalAI does not load a model again when we restart."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, owner: str) -> Selection:
        with self._database.read() as connection:
            return _read(connection, owner)

    def add(self, owner: str, model: LoadedName) -> None:
        with self._database.write() as connection:
            (selection := _read(connection, owner)).add(model)
            _write(connection, owner, selection)

    def free(self, owner: str, name: str | None) -> Selection:
        """Undo one load, and return what is left."""
        with self._database.write() as connection:
            (selection := _read(connection, owner)).free(name)
            _write(connection, owner, selection)
        return selection


def _read(connection: sqlite3.Connection, owner: str) -> Selection:
    row = connection.execute("SELECT selection FROM selections WHERE owner = ?", (owner,)).fetchone()
    return _SELECTION.validate_json(row[0]) if row else Selection()


def _write(connection: sqlite3.Connection, owner: str, selection: Selection) -> None:
    connection.execute("REPLACE INTO selections VALUES (?, ?)", (owner, _SELECTION.dump_json(selection)))
