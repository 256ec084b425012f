"""Downloads models before Ray starts, so that the user sees progress and a failure is reported at once."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub.utils.tqdm import disable_progress_bars

from app import sources
from app.cli.config_file import ConfigFile
from app.cli.resources import Requirements, deployment_requirements
from app.config import BackendConfig, GeneratorConfig, ModelConfig
from app.errors import LoadError, RoundhouseError
from app.models.memory import check_fits
from app.models.preflight import check_before_download
from app.sources.revisions import wanted_revisions


@dataclass(frozen=True)
class Download:
    """A downloaded source: the commit that it resolved to, and its local folder."""

    revision: str | None
    folder: Path


def download_for_startup(file: ConfigFile) -> None:
    """Download the models that start with a replica, unless they cannot fit this machine.

    A model that starts asleep is only looked up, because it may never be requested.
    """
    for app, config in file.applications:
        requirements = deployment_requirements(app, config)
        for name, model in config.models.items():
            if _has_own_environment(requirements[name]):
                continue
            with as_load_error(name):
                if requirements[name].replicas:
                    download(model, requirements[name])
                else:
                    for source, revision in wanted_revisions(model).items():
                        sources.resolve_revision(source, revision)


def download(model: ModelConfig, to_run_here: Requirements | None = None) -> dict[str, Download]:
    """Download every source of a model, and return the results by source."""
    commits = {
        each: sources.resolve_revision(each, wanted) for each, wanted in wanted_revisions(model).items()
    }
    if to_run_here and isinstance(model, BackendConfig) and model.source:
        gpus = to_run_here.stage_gpus(model)
        # Asking a GPU for its size imports torch. With nothing to download, the replica can do that.
        if not (any(gpus.values()) and sources.is_downloaded(model.source, commits[model.source])):
            check_fits(model, commits, gpus)
    downloads = {}
    for source, commit in commits.items():
        if isinstance(model, GeneratorConfig) and source in (model.source, model.draft_model):
            with disable_progress_bars():
                check_before_download(source, commit)
        if missing := not sources.is_downloaded(source, commit):
            print(f"Downloading {source}")
        # huggingface_hub would also draw its progress bars into a log file, and for cached files.
        with nullcontext() if missing and sys.stderr.isatty() else disable_progress_bars():
            downloads[source] = Download(commit, sources.fetch(source, commit))
    return downloads


@contextmanager
def as_load_error(name: str) -> Iterator[None]:
    """Re-raise a RoundhouseError as a LoadError that names the model."""
    try:
        yield
    except RoundhouseError as error:
        raise LoadError(f"'{name}' failed to load: {error.message}") from None


def _has_own_environment(requirements: Requirements) -> bool:
    """Whether the replicas may use a different working folder, hub, token or cache from this process."""
    environment = requirements.runtime_env
    return "working_dir" in environment or any(name.startswith("HF_") for name in environment["env_vars"])
