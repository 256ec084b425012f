"""Reads a Serve config file, and finds the mistakes that Ray would ignore or only meet after starting."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema

from app import sources
from app.cli.scaling import scaling_warnings
from app.config import (
    INGRESS,
    REGISTRY,
    Config,
    CustomModuleConfig,
    GeneratorConfig,
    RouterConfig,
    nearest,
    parse_config,
)
from app.config.document import BUILDER, invalid, read_document
from app.encoders.router.examples import read_examples
from app.errors import ConfigError, LoadError


@dataclass(frozen=True)
class ConfigFile:
    serve: ServeDeploySchema
    models: dict[str, Config]  # by application; the file may also hold applications that are not ours
    warnings: list[str]
    title: str  # what to call it before the user

    @property
    def ours(self) -> list[tuple[ServeApplicationSchema, Config]]:
        return [(app, self.models[app.name]) for app in self.serve.applications if app.name in self.models]


def read_config_file(path: Path | None) -> ConfigFile:
    return check_document(*read_document(path))


def check_document(document: dict[str, Any], title: str) -> ConfigFile:
    """Raises a ConfigError with a line for each problem."""
    problems = list(_unknown_keys(document, ServeDeploySchema, ""))
    models = {}
    try:
        serve = ServeDeploySchema.model_validate(document)
    except ValidationError as error:
        raise invalid(title, problems + _lines(error)) from None
    ours = {index: app for index, app in enumerate(serve.applications) if app.import_path == BUILDER}
    if not ours:
        problems.append(f"applications: none has `import_path: {BUILDER}`")
    for index, app in ours.items():
        try:
            config = models[app.name] = parse_config(app.args)
            found = [*_deployment_problems(app, config), *_file_problems(app, config)]
        except ConfigError as error:
            found = error.message.splitlines()
        problems += [f"applications.{index}.{problem}" for problem in found]
    if problems:
        raise invalid(title, problems)
    warnings = [line for app in ours.values() for line in scaling_warnings(app, models[app.name])]
    return ConfigFile(serve, models, warnings, title)


def _lines(error: ValidationError, *prefix: str) -> list[str]:
    lines = []
    for problem in error.errors():
        message = problem["msg"].removeprefix("Value error, ")
        if message.startswith("max_queued_requests"):
            message += " For no queue at all, give the model `queue: false`."
        lines.append(f"{'.'.join(map(str, [*prefix, *problem['loc']]))}: {message}")
    return lines


def _unknown_keys(value: Any, annotation: Any, path: str) -> Iterator[str]:
    """Walk Ray's own schemas, which ignore the keys that they do not know."""
    schema = _schema_in(annotation)
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _unknown_keys(item, annotation, f"{path}{index}.")
    elif schema and isinstance(value, dict):
        for key, item in value.items():
            if key in schema.model_fields:
                yield from _unknown_keys(item, schema.model_fields[key].annotation, f"{path}{key}.")
            else:
                yield f"{path}{key}: unknown key (did you mean '{nearest(str(key), schema.model_fields)}'?)"


def _schema_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_schema_in, get_args(annotation))), None)


def _deployment_problems(app: ServeApplicationSchema, config: Config) -> Iterator[str]:
    names = [*config.models, INGRESS, REGISTRY]
    for index, deployment in enumerate(app.deployments):
        path, name = f"deployments.{index}", deployment.name
        if name not in names:
            hint = config.owners.get(name) or nearest(name, names)  # an adapter is part of its base's
            yield f"{path}.name: there is no deployment '{name}' (did you mean '{hint}'?)"
        elif name in app.deployment_names[:index]:
            yield f"{path}.name: '{name}' is listed twice"
        if name == REGISTRY and {"num_replicas", "autoscaling_config"} & deployment.model_fields_set:
            yield f"{path}: the registry always has one replica"
        if isinstance(deployment.autoscaling_config, dict):
            try:
                AutoscalingConfig(**deployment.autoscaling_config)
            except ValidationError as error:
                yield from _lines(error, path, "autoscaling_config")
    with_gpu = {d.name for d in app.deployments if getattr(d.ray_actor_options, "num_gpus", None)}
    for name, router in config.routers.items():
        if router.runtime == "compiled" and name not in with_gpu:
            yield f"args.models.{name}.runtime: `compiled` needs a deployment with `num_gpus`"
        if router.runtime == "onnx" and router.device == "auto" and name in with_gpu:
            yield f"args.models.{name}.runtime: `onnx` runs on a CPU, and the deployment has `num_gpus`"


def _file_problems(app: ServeApplicationSchema, config: Config) -> Iterator[str]:
    if "working_dir" in app.runtime_env:
        return  # relative paths mean that folder, which only the cluster unpacks
    known = {*config.owners, *config.aliases}
    for user, target in config.references:
        if target not in known and not any(
            _is_watched(target, model) for model in config.generators.values()
        ):
            yield f"args: '{user}' routes to '{target}', which is no model and in no `adapter_dir`"
    for name, model in config.models.items():
        for key, source in model.sources.items():
            if sources.is_gguf(source) and (model.kind != "generator" or key.startswith("adapters.")):
                yield f"args.models.{name}.{key}: only a generator or its draft model can be a GGUF file"
            try:
                if sources.is_local(source):
                    sources.local_path(source)
            except LoadError as error:
                yield f"args.models.{name}.{key}: {error.message}"
        if (
            isinstance(model, CustomModuleConfig)
            and model.checkpoint
            and not Path(model.checkpoint).expanduser().is_file()
        ):
            yield f"args.models.{name}.checkpoint: There is no file {Path(model.checkpoint).absolute()}."
        if isinstance(model, GeneratorConfig):
            yield from (f"args.models.{name}.{line}" for line in _folder_problems(model))
        if isinstance(model, RouterConfig) and model.examples:
            yield from (
                f"args.models.{name}.{line}" for line in _example_problems(model.examples, model.routes)
            )


def _folder_problems(model: GeneratorConfig) -> Iterator[str]:
    roots = {f"adapter_roots.{index}": root for index, root in enumerate(model.adapter_roots)}
    for key, folder in {"adapter_dir": model.adapter_dir, **roots}.items():
        if folder and not Path(folder).expanduser().is_dir():
            yield f"{key}: There is no folder {Path(folder).absolute()}."
    for name in [] if isinstance(model.preload, bool) else model.preload:
        if name not in model.adapters and not _is_watched(name, model):
            yield f"preload: the generator has no adapter '{name}'"


def _is_watched(name: str, model: GeneratorConfig) -> bool:
    return bool(model.adapter_dir and Path(model.adapter_dir, name).expanduser().is_dir())


def _example_problems(path: str, routes: Iterable[str]) -> Iterator[str]:
    try:
        labels = {example.label for example in read_examples(path)} - {""}
    except LoadError as error:
        yield f"examples: {error.message}"
        return
    for label in routes:
        if label not in labels:
            yield f"routes: no example has the label '{label}' (did you mean '{nearest(label, labels)}'?)"
