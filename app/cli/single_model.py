"""Builds the config for `roundhouse serve --model`."""

import re
from pathlib import Path
from typing import Any

from app import sources
from app.cli.config_file import ConfigFile, check_document
from app.config import INGRESS, NAME_PATTERN, NAME_RULE, REGISTRY
from app.config.document import BUILDER
from app.errors import ConfigError, LoadError


def single_model_config(
    source: str, name: str | None, adapters: list[tuple[str, str]], gpu: bool
) -> ConfigFile:
    """Return the config that serves one generator and its adapters, which are (name, source) pairs."""
    flags = {"--model": source} | {f"--adapter {adapter}": path for adapter, path in adapters}
    for flag, value in flags.items():
        _check_source(flag, value)
    name = _default_name(source) if name is None else name
    _check_names([name, *(adapter for adapter, _ in adapters)])
    model = {"kind": "generator", "source": source, "adapters": dict(adapters)}
    application: dict[str, Any] = {
        "name": "roundhouse",
        "import_path": BUILDER,
        "args": {"models": {name: model}},
        "deployments": [{"name": name, "ray_actor_options": {"num_cpus": 1, "num_gpus": int(gpu)}}],
    }
    return check_document({"applications": [application]}, "The command line")


def _default_name(source: str) -> str:
    """Make a valid model name from the last part of a hub id or a path."""
    last = Path(source).expanduser().resolve().name if source.endswith((".", "./")) else Path(source).name
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", last.rpartition(":")[2].removesuffix(".gguf")).strip("._-")[:128]
    return name if name not in ("", INGRESS, REGISTRY) else "model"


def _check_source(flag: str, source: str) -> None:
    if not source.strip():
        raise ConfigError(f"{flag} is empty. Give it a hub id or a path.")
    try:
        if sources.is_local(source):
            sources.local_path(source)
    except LoadError as error:
        raise ConfigError(f"{flag}: {error.message} Give it a hub id or a path that exists.") from None


def _check_names(names: list[str]) -> None:
    for name in names:
        if not re.fullmatch(NAME_PATTERN, name):
            raise ConfigError(f"'{name}' cannot be a name. A name has {NAME_RULE}.")
        if name in (INGRESS, REGISTRY) or names.count(name) > 1:
            raise ConfigError(f"The name '{name}' is taken. Choose another, with --name or in --adapter.")
