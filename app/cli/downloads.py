"""Fetches a model's files in this process, where a failure is quick and progress can be seen."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub.utils.tqdm import disable_progress_bars

from app import sources
from app.cli.config_file import ConfigFile
from app.cli.demands import Demand, demands
from app.config import ModelConfig
from app.errors import LoadError, RoundhouseError
from app.main import wanted_revisions


@dataclass(frozen=True)
class Fetched:
    revision: str | None
    folder: Path


def download_for_start(file: ConfigFile) -> None:
    """A model that starts asleep is only looked up, as it may never be asked for."""
    for app, config in file.ours:
        wanted = demands(app, config)
        for name, model in config.models.items():
            if _looks_elsewhere(wanted[name]):
                continue
            with blaming(name):
                if wanted[name].replicas:
                    download(model)
                else:
                    for source, revision in wanted_revisions(model).items():
                        sources.resolve_revision(source, revision)


def download(model: ModelConfig) -> dict[str, Fetched]:
    """By source."""
    fetched = {}
    for source, revision in wanted_revisions(model).items():
        commit = sources.resolve_revision(source, revision)
        if new := not sources.is_downloaded(source, commit):
            print(f"Downloading {source}")
        # The library draws its bars in a log file too, and for files that it has already.
        with nullcontext() if new and sys.stderr.isatty() else disable_progress_bars():
            fetched[source] = Fetched(commit, sources.fetch(source, commit))
    return fetched


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except RoundhouseError as error:
        raise LoadError(f"'{name}' failed to load: {error.message}") from None


def _looks_elsewhere(demand: Demand) -> bool:
    """Whether its replicas have another working folder, hub, token or cache than this process."""
    environment = demand.runtime_env
    return "working_dir" in environment or any(name.startswith("HF_") for name in environment["env_vars"])
