"""The folder that a training command writes. It is replaced whole, and only if that loses no other file."""

import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from app.errors import LoadError


@dataclass(frozen=True)
class OutputFolder:
    """A folder for a trained model, which may hold an earlier one."""

    path: Path
    kind: str  # of model, for messages
    names: Collection[str]  # of all that a trained model's folder may hold
    is_ours: Callable[[Path], bool]  # whether a folder was written by the same command

    def check(self) -> None:
        """Raise a `LoadError` if the folder cannot be replaced."""
        with self.writing():
            names = {entry.name for entry in self.path.iterdir()} if self.path.exists() else set()
        if names and self.is_ours(self.path):
            names -= {*self.names, ".DS_Store"}
        if names:
            raise LoadError(
                f"{self.path} holds '{min(names)}', which is no part of a trained {self.kind} and would be "
                "lost. Move it, or choose another folder."
            )
        if os.path.ismount(self.path):
            raise LoadError(f"{self.path} is a mount point, which cannot be replaced. Name a folder in it.")

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yield an empty folder, which replaces this one if the block succeeds. A failure leaves it alone."""
        self.check()
        with self.writing():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path.parent, prefix=f".{self.path.name}-") as scratch:
                staging, old = Path(scratch, "new"), Path(scratch, "old")
                staging.mkdir()
                yield staging
                self.check()  # again, as training takes a while
                try:
                    if self.path.exists():
                        self.path.rename(old)
                    staging.rename(self.path)
                finally:
                    if old.exists() and not self.path.exists():
                        old.rename(self.path)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn the block's errors of the file system into a `LoadError`."""
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise LoadError(f"The {self.kind} cannot be written to {self.path}: {cause}.") from error
