"""Limits what an admin route may put in a model's config, so that its key can run no code and read no path.

Whoever wrote the server's own config is trusted. Whatever that config allows, a change may use too.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from app import sources
from app.config import AdapterHostConfig, Config, GeneratorConfig, ModelConfig, nearest
from app.config.spec import SCALING_KEYS, ModelSpec
from app.errors import Forbidden, InvalidRequest

# Each key that runs code or reads a secret, with the keys that decide which code it runs or who is sent it.
_TRUSTED_WITH = {
    "factory": ("factory_args",),
    "trust_remote_code": ("source", "revision", "speculation"),
    "api_key_env": ("base_url",),
}
# Ray's keys that name no code, path or environment variable.
_PLAIN_OPTIONS = (
    *SCALING_KEYS,
    *("ray_actor_options", "max_replicas_per_node", "health_check_period_s", "health_check_timeout_s"),
    *("placement_group_bundles", "placement_group_strategy", "placement_group_bundle_label_selector"),
    *("graceful_shutdown_timeout_s", "graceful_shutdown_wait_loop_s", "max_surge_percent"),
)
_TRUSTED_OPTIONS = (
    *("user_config", "logging_config", "request_router_config", "deployment_actors", "backpressure_config"),
    *("gang_scheduling_config", "rolling_update_percentage"),
)
_TRUSTED_NESTED_OPTIONS = {"ray_actor_options": "runtime_env", "autoscaling_config": "policy"}


def check_trusted(spec: ModelSpec, config: Config, configured: Mapping[str, ModelSpec]) -> ModelSpec:
    """Raise unless the server's config allows everything in `spec`. Returns it as it is to be stored."""
    models = [each.config for each in configured.values()]
    for key, others in _TRUSTED_WITH.items():
        keys = {key, *others}
        wanted = spec.config.model_dump(include=keys)
        if wanted.get(key) and wanted not in [model.model_dump(include=keys) for model in models]:
            same = " and ".join(f"'{other}'" for other in others if other in wanted)
            raise Forbidden(
                f"'{key}' needs a model in the server's config that has it, with this {same}.", key
            )
    hosts = {host for model in models for host in _image_hosts(model)}
    if unlisted := sorted(set(_image_hosts(spec.config)) - hosts):
        message = f"'images.allowed_hosts' has {unlisted[0]!r}, which no model in the server's config lists."
        raise Forbidden(message, "images")
    allowed = [option for each in configured.values() for option in _trusted_options(each.options)]
    for path, value in _trusted_options(spec.options):
        if (path, value) not in allowed:
            raise Forbidden(f"'deployment.{path}' must be as in the server's config.", "deployment")
    roots = [*config.model_roots, *(path for model in models for _, path in _local_paths(model))]
    for key, path in _local_paths(spec.config):
        if not is_inside(path, roots):
            raise Forbidden(
                f"'{key}' must be a hub id, or lie in a folder that the server's config names. "
                "Add one to `args.model_roots`, and restart.",
                key,
            )
    return _with_configured_disk_cache(spec, models)


def is_inside(path: str, roots: Iterable[str]) -> bool:
    """Return whether `path` is one of `roots` or lies in one, once all links have been followed."""
    return "\0" not in path and any(_real(path).is_relative_to(_real(root)) for root in roots)


def _image_hosts(model: ModelConfig) -> list[str]:
    return model.images.allowed_hosts if isinstance(model, GeneratorConfig) else []


def _real(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111  (these never raise)


def _local_paths(model: ModelConfig) -> Iterator[tuple[str, str]]:
    """Yield every path that the model would read, with its key."""
    either = dict(model.sources)
    paths = {key: getattr(model, key, None) for key in ("examples", "checkpoint", "adapter_dir")}
    if isinstance(model, AdapterHostConfig):
        paths |= {f"adapter_roots.{index}": root for index, root in enumerate(model.adapter_roots)}
    if isinstance(model, GeneratorConfig):
        files = {f"steering.{name}": each.source for name, each in model.steering.items()}
        paths |= {key: file for key, file in files.items() if not sources.is_hub_file(file)}
        if isinstance(model.mtp, str) and model.mtp not in either.values():
            paths["speculation.mtp"] = model.mtp
    yield from ((key, path) for key, path in paths.items() if path)
    yield from ((key, source) for key, source in either.items() if sources.is_local(source))


def _trusted_options(options: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield those of Ray's keys that could run code, with their values."""
    for key, value in options.items():
        if key in _TRUSTED_OPTIONS:
            yield key, value
        elif key not in _PLAIN_OPTIONS:
            hint = nearest(key, _PLAIN_OPTIONS)
            raise InvalidRequest(f"deployment: unknown key '{key}' (did you mean '{hint}'?)", "deployment")
        elif isinstance(value, dict) and (inner := _TRUSTED_NESTED_OPTIONS.get(key, "")) in value:
            yield f"{key}.{inner}", value[inner]


def _with_configured_disk_cache(spec: ModelSpec, models: list[ModelConfig]) -> ModelSpec:
    """A disk cache writes and deletes files, so it must be in a folder where the config has one."""
    if not (isinstance(spec.config, GeneratorConfig) and (cache := spec.config.disk_cache)):
        return spec
    for known in filter(None, (getattr(model, "disk_cache", None) for model in models)):
        if is_inside(cache.path, [known.path]) and is_inside(known.path, [cache.path]):
            same = cache.model_copy(update={"path": known.path})
            return replace(spec, config=spec.config.model_copy(update={"disk_cache": same}))
    raise Forbidden("'disk_cache.path' must be one that the server's config has.", "disk_cache")
