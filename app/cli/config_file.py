"""Reads a Serve config file, and finds the mistakes that Ray would ignore or only report after starting."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema

from app import sources
from app.config import (
    INGRESS,
    REGISTRY,
    Config,
    CustomModuleConfig,
    GeneratorConfig,
    LocalConfig,
    RouterConfig,
    nearest,
    parse_config,
)
from app.config.document import BUILDER, invalid, read_document
from app.deployments.binding import deployment_defaults
from app.encoders.router.examples import read_examples
from app.errors import ConfigError, LoadError
from app.sources.model_config import check_not_adapter, check_not_trainer_output


@dataclass(frozen=True)
class ConfigFile:
    """A validated config file: Ray Serve's schema, and the parsed `args` of our applications."""

    serve: ServeDeploySchema
    models: dict[str, Config]  # by application name, for Roundhouse's applications only
    warnings: list[str]
    title: str  # what messages call the file

    @property
    def applications(self) -> list[tuple[ServeApplicationSchema, Config]]:
        """Each Roundhouse application in the file, with its parsed `args`."""
        return [(app, self.models[app.name]) for app in self.serve.applications if app.name in self.models]

    def update_args(self, app: ServeApplicationSchema, **args: Any) -> None:
        """Replace some of an application's `args`."""
        app.args.update(args)
        self.models[app.name] = parse_config(app.args)

    def override(self, key: str, value: Any) -> None:
        """Apply a flag that no two applications could share, whatever the `args` of the only one say."""
        (app, _), *others = self.applications
        if others:
            raise ConfigError(f"{self.title} has several applications. Give each its own `args.{key}`.")
        self.update_args(app, **{key: value})


def read_config_file(path: Path | None) -> ConfigFile:
    """Read and validate a config file. Without a path, read the working folder's or else the default."""
    return check_document(*read_document(path))


def check_document(document: dict[str, Any], title: str) -> ConfigFile:
    """Validate a config file's content, or raise a ConfigError with a line for each problem."""
    problems = list(_unknown_keys(document, ServeDeploySchema, ""))
    models = {}
    try:
        serve = ServeDeploySchema.model_validate(document)
    except ValidationError as error:
        raise invalid(title, problems + _validation_problems(error)) from None
    our_apps = {index: app for index, app in enumerate(serve.applications) if app.import_path == BUILDER}
    if not our_apps:
        problems.append(f"applications: none has `import_path: {BUILDER}`")
    for index, app in our_apps.items():
        try:
            config = models[app.name] = parse_config(app.args)
            found = [*_deployment_problems(app, config), *_file_problems(app, config)]
        except ConfigError as error:
            found = error.message.splitlines()
        problems += [f"applications.{index}.{problem}" for problem in found]
    ports = [serve.http_options.port, *(config.grpc_port for config in models.values() if config.grpc_port)]
    for port in {port for port in ports if ports.count(port) > 1}:
        problems.append(f"grpc_port: {port} is also the port of HTTP or of another application")
    if problems:
        raise invalid(title, problems)
    warnings = [line for app in our_apps.values() for line in scaling_warnings(app, models[app.name])]
    return ConfigFile(serve, models, warnings, title)


def _validation_problems(error: ValidationError, *prefix: str) -> list[str]:
    lines = []
    for problem in error.errors():
        message = problem["msg"].removeprefix("Value error, ")
        if message.startswith("max_queued_requests"):
            message += " For no queue at all, give the model `queue: false`."
        lines.append(f"{'.'.join(map(str, [*prefix, *problem['loc']]))}: {message}")
    return lines


def _unknown_keys(value: Any, annotation: Any, path: str) -> Iterator[str]:
    """Find the keys that are not in Ray's schemas, which Ray itself would silently ignore."""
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
    """Return the pydantic model inside an annotation such as `list[Schema] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_schema_in, get_args(annotation))), None)


def _deployment_problems(app: ServeApplicationSchema, config: Config) -> Iterator[str]:
    """Find the entries of `deployments` that name no model, or that contradict its config."""
    names = [*config.models, INGRESS, REGISTRY]
    for index, deployment in enumerate(app.deployments):
        path, name = f"deployments.{index}", deployment.name
        if name not in names:
            hint = config.owners.get(name) or nearest(name, names)  # for an adapter, its base model
            yield f"{path}.name: there is no deployment '{name}' (did you mean '{hint}'?)"
        elif name in app.deployment_names[:index]:
            yield f"{path}.name: '{name}' is listed twice"
        if name == REGISTRY and {"num_replicas", "autoscaling_config"} & deployment.model_fields_set:
            yield f"{path}: the registry always has one replica"
        if isinstance(deployment.autoscaling_config, dict):
            try:
                AutoscalingConfig(**deployment.autoscaling_config)
            except ValidationError as error:
                yield from _validation_problems(error, path, "autoscaling_config")
    with_gpu = {d.name for d in app.deployments if getattr(d.ray_actor_options, "num_gpus", None)}
    for name, router in config.routers.items():
        if router.runtime == "compiled" and name not in with_gpu:
            yield f"args.models.{name}.runtime: `compiled` needs a deployment with `num_gpus`"
        if router.runtime == "onnx" and router.device == "auto" and name in with_gpu:
            yield f"args.models.{name}.runtime: `onnx` runs on a CPU, and the deployment has `num_gpus`"


def _file_problems(app: ServeApplicationSchema, config: Config) -> Iterator[str]:
    """Find the local files and folders that are missing, or that lack what the config names in them."""
    if "working_dir" in app.runtime_env:
        return  # paths are then relative to that folder, which only the cluster unpacks
    known = {*config.owners, *config.aliases}
    for referrer, target in config.references:
        if target not in known and not any(
            _is_in_adapter_dir(target, model) for model in config.adapter_hosts.values()
        ):
            yield f"args: '{referrer}' routes to '{target}', which is no model and in no `adapter_dir`"
    for name, model in config.models.items():
        for key, source in model.sources.items():
            if sources.is_gguf(source) and model.kind != "generator":
                yield f"args.models.{name}.{key}: only a generator and its adapters can be GGUF files"
            try:
                if sources.is_local(source):
                    check_not_trainer_output(folder := sources.local_path(source))
                    if not key.startswith("adapters.") and model.kind == "generator":
                        check_not_adapter(folder, model.kind)
            except LoadError as error:
                yield f"args.models.{name}.{key}: {error.message}"
        if (
            isinstance(model, CustomModuleConfig)
            and model.checkpoint
            and not Path(model.checkpoint).expanduser().is_file()
        ):
            yield f"args.models.{name}.checkpoint: There is no file {Path(model.checkpoint).absolute()}."
        if isinstance(model, LocalConfig):
            yield from (f"args.models.{name}.{line}" for line in _folder_problems(model))
        if isinstance(model, RouterConfig) and model.examples:
            yield from (
                f"args.models.{name}.{line}" for line in _example_problems(model.examples, model.routes)
            )


def _folder_problems(model: LocalConfig) -> Iterator[str]:
    roots = {f"adapter_roots.{index}": root for index, root in enumerate(model.adapter_roots)}
    for key, folder in {"adapter_dir": model.adapter_dir, **roots}.items():
        if folder and not Path(folder).expanduser().is_dir():
            yield f"{key}: There is no folder {Path(folder).absolute()}."
    for name, steering in model.steering.items() if isinstance(model, GeneratorConfig) else ():
        try:
            if not sources.is_hub_file(steering.source):
                sources.fetch_file(steering.source)
        except LoadError as error:
            yield f"steering.{name}: {error.message}"
    for name in [] if isinstance(model.preload, bool) else model.preload:
        if name not in model.adapters and not _is_in_adapter_dir(name, model):
            yield f"preload: the model has no adapter '{name}'"


def _is_in_adapter_dir(name: str, model: LocalConfig) -> bool:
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


def scaling_warnings(app: ServeApplicationSchema, config: Config) -> Iterator[str]:
    """Warn of autoscaling targets that no load can reach, because refused requests are not counted."""
    for deployment in app.deployments:
        options, model = deployment.model_dump(exclude_unset=True), config.models.get(deployment.name)
        if model is None or not options.get("autoscaling_config"):
            continue
        scaling = AutoscalingConfig(**options["autoscaling_config"])
        _, slots, queue, _ = deployment_defaults(model, options)
        slots, queue = options.get("max_ongoing_requests", slots), options.get("max_queued_requests", queue)
        waiting = 0 if not model.queue else math.inf if queue < 0 else queue
        target = scaling.get_target_ongoing_requests()
        for replicas in range(max(scaling.min_replicas, 1), scaling.max_replicas):
            if (admitted := replicas * slots + waiting) <= replicas * target:
                yield (
                    f"Warning: '{deployment.name}' will not scale above {replicas}: its slots and queue hold "
                    f"at most {admitted} requests. Lower `target_ongoing_requests` from {target:g}."
                )
                break
