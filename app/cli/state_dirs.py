"""Chooses and holds the `state_dir` of each application that `roundhouse serve` runs."""

import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from app import sources
from app.cli.config_file import ConfigFile
from app.registry.state_dir import SERVER_ID, StateDirLock, default_state_dir


def origin_of(config: Path | None, model: str | None, home: Path) -> str:
    """Return what a server's default `state_dir` is named after: its `--model`, or else its config file."""
    if model is not None:
        return _absolute(model, home) if sources.is_local(model) else model
    path = config or Path("serve_config.yaml")
    return _absolute(path, home) if os.path.lexists(path) else "default"


def settle_folders(file: ConfigFile, origin: str, home: Path) -> None:
    """Give each application a `state_dir`, and resolve the `~` of every folder that the server writes to.

    Ray's own home folder is temporary, so a folder that a replica created under `~` would end with it.
    """
    for app, config in file.applications:
        for name, generator in config.generators.items():
            if generator.disk_cache:
                app.args["models"][name]["disk_cache"]["path"] = _absolute(generator.disk_cache.path, home)
        state_dir = config.state_dir or default_state_dir(origin, app.name)
        file.update_args(app, state_dir=_absolute(state_dir, home))


def _absolute(path: str | Path, home: Path) -> str:
    parts = Path(path).parts
    return os.path.normpath(
        home.joinpath(*parts[1:]) if parts[:1] == ("~",) else Path(path).expanduser().absolute()
    )


@contextmanager
def holding_state_dirs(file: ConfigFile) -> Iterator[None]:
    """Lock each `state_dir` before Ray starts, so that it stays locked while a registry restarts."""
    server = os.environ.get(SERVER_ID) or f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(4)}"
    os.environ[SERVER_ID] = server
    with ExitStack() as stack:
        for name, config in file.models.items():
            assert config.state_dir
            stack.enter_context(closing(StateDirLock(Path(config.state_dir), f"{server}/{name}")))
        yield
