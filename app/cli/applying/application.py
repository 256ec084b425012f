"""Reads the application to apply from a config file, without Ray and without looking at its paths."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, JsonValue, ValidationError

from app.config import INGRESS, REGISTRY, Config, nearest
from app.config.application import format_problem
from app.config.base import ON_ANOTHER_HOST, Section
from app.config.document import BUILDER, invalid, read_document
from app.errors import ConfigError


class _Entry(Section):
    """An entry of `applications`. A misspelt `deployments` would reset every model's, so it is refused."""

    name: str = "default"
    import_path: str
    route_prefix: str | None = "/"
    args: dict[str, Any] = Field(default_factory=dict)
    deployments: list[dict[str, JsonValue]] = Field(default_factory=list)
    runtime_env: Any = None
    host: Any = None
    port: Any = None
    autoscaling_policy: Any = None
    logging_config: Any = None
    external_scaler_enabled: Any = None


class _Document(BaseModel):
    applications: list[_Entry]


@dataclass(frozen=True)
class Application:
    """One Roundhouse application of a config file."""

    config: Config
    bodies: dict[str, dict[str, Any]]  # for `PUT /v1/models/NAME`, by name
    fixed_deployments: list[str]  # the entries of `deployments` that are not a model's
    others: list[str]  # the names of the file's other Roundhouse applications


def read_application(path: Path, url: str, name: str | None) -> Application:
    """Read the application `name`, or the only one, or the one whose `route_prefix` is the path of `url`."""
    try:
        document = _Document.model_validate(read_document(path)[0])
    except ValidationError as error:
        raise invalid(path, [format_problem(each, each["loc"]) for each in error.errors()]) from None
    if not (entries := [entry for entry in document.applications if entry.import_path == BUILDER]):
        raise invalid(path, [f"applications: none has `import_path: {BUILDER}`"])
    entry = _choose(entries, url, name)
    try:
        config = Config.model_validate(entry.args, context=ON_ANOTHER_HOST)
    except ValidationError as error:
        raise invalid(
            path, [format_problem(each, ("args", *each["loc"])) for each in error.errors()]
        ) from None
    deployments = _deployments_by_name(path, entry, [*config.models, INGRESS, REGISTRY])
    models = entry.args["models"]
    bodies = {key: model | {"deployment": deployments.pop(key, {})} for key, model in models.items()}
    return Application(config, bodies, [*deployments], [each.name for each in entries if each is not entry])


def _choose(entries: list[_Entry], url: str, name: str | None) -> _Entry:
    if name:
        found = [entry for entry in entries if entry.name == name]
    else:
        prefix = urlsplit(url).path or "/"
        found = [entry for entry in entries if len(entries) == 1 or entry.route_prefix == prefix]
    if len(found) != 1:
        choices = ", ".join(f"'{entry.name}' at {entry.route_prefix}" for entry in entries)
        raise ConfigError(
            f"Choose one of the file's applications: {choices}. "
            "End --url with its route prefix, or name it with --application."
        )
    return found[0]


def _deployments_by_name(path: Path, entry: _Entry, names: list[str]) -> dict[str, dict[str, Any]]:
    deployments = {}
    for keys in entry.deployments:
        if (name := str(keys.get("name"))) not in names:
            hint = nearest(name, names)
            raise invalid(path, [f"deployments: there is no deployment '{name}' (did you mean '{hint}'?)"])
        if name in deployments:
            raise invalid(path, [f"deployments: '{name}' is listed twice"])
        deployments[name] = {key: value for key, value in keys.items() if key != "name"}
    return deployments
