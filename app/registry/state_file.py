"""The file `registry.json` in `state_dir`."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from app.config import Config, Routing
from app.errors import LoadError, ModelUnavailable
from app.registry.catalog import AdapterEntry, AliasWeights
from app.sources.digests import stat_signature
from app.sources.folders import write_atomically

FILE, LOCK = "registry.json", ".registry.lock"


def file_version(folder: Path) -> tuple[int, ...] | None:
    """Return a value that changes whenever the file is written."""
    with suppress(OSError):
        return stat_signature((folder / FILE).stat())
    return None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes from writing. A registry that was cut off may still run beside its replacement."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (folder / LOCK).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise ModelUnavailable(f"Nothing was changed: cannot write to {folder}: {error.strerror}.") from error


class SavedState(BaseModel):
    """The changes that admin routes have made on top of the config."""

    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    adapters: dict[str, AdapterEntry] = {}
    # Adapters of the config or a folder, hidden while they have this digest.
    removed: dict[str, str | None] = {}
    aliases: dict[str, AliasWeights | None] = {}  # None hides one of the config's
    loads: dict[str, int] = {}
    unloaded: set[str] = set()
    routing: dict[str, Routing] = {}

    @classmethod
    def read(cls, folder: Path) -> "SavedState":
        path = folder / FILE
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return cls()
        except OSError as error:
            raise LoadError(f"Cannot read {path}: {error.strerror}.") from error
        except ValidationError as error:
            problem = error.errors()[0]
            raise LoadError(
                f"{path} is damaged, or from a later release, and was left as it is. "
                f"{'.'.join(map(str, problem['loc'])) or 'The file'}: {problem['msg']}."
            ) from None

    def route_targets(self, config: Config) -> dict[str, set[str]]:
        return {name: self.routing.get(name, router).targets for name, router in config.routers.items()}

    def write(self, folder: Path) -> None:
        """Replace the file. The folder must be `locked`."""
        write_atomically(folder / FILE, self.model_dump_json(indent=1).encode())
