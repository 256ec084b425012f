"""A model's whole specification, and its form as JSON in the admin API and in the saved state."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import Field, TypeAdapter, ValidationError

from app.config.adapters import AdapterHostConfig
from app.config.application import ModelConfig, format_problem
from app.config.base import QueueConfig
from app.errors import InvalidRequest

Body = dict[str, Any]  # a model's config, with Ray's keys under "deployment"
HIDDEN = "(as in the server's config)"
# Ray's keys that Serve can change without restarting a replica.
SCALING_KEYS = ("num_replicas", "autoscaling_config", "max_ongoing_requests", "max_queued_requests")
# The keys of a model that a change can set without loading it again.
_NO_RELOAD = {*QueueConfig.model_fields, "adapter_dir", "adapter_roots", "preload", "power_percent"}
_NO_RELOAD |= {"default", "min_confidence", "classifier", "decision_log", "capture", "when_unavailable"}
_MODEL: TypeAdapter[ModelConfig] = TypeAdapter(Annotated[ModelConfig, Field(discriminator="kind")])


@dataclass(frozen=True)
class ModelSpec:
    """Everything that it takes to deploy one model."""

    config: ModelConfig
    options: dict[str, Any] = field(default_factory=dict)  # Ray's keys, as in an entry of `deployments`
    revisions: dict[str, str | None] = field(default_factory=dict)  # the hub's commit for each source
    pushed_folder: str | None = None  # of a router, in place of the config's source

    @classmethod
    def parse(cls, body: Body) -> Self:
        """Validate the model's keys of a body. Ray's keys are left to Ray."""
        keys = dict(body)
        if not isinstance(options := keys.pop("deployment", {}), dict):
            raise InvalidRequest("'deployment' must be an object with Ray's keys.", "deployment")
        try:
            return cls(_MODEL.validate_python(keys), options)
        except ValidationError as error:
            problems = [format_problem(problem, problem["loc"][1:]) for problem in error.errors()]
            raise InvalidRequest("\n".join(problems[:20])) from None

    @cached_property
    def body(self) -> Body:
        """The keys that differ from their defaults."""
        keys = self.config.model_dump(mode="json", exclude_defaults=True)
        return {"kind": self.config.kind} | keys | {"deployment": self.options}

    @property
    def public_body(self) -> Body:
        """The body without its `runtime_env`, which may hold secrets."""
        return self.with_runtime_env(HIDDEN).body if self.runtime_env else self.body

    @property
    def runtime_env(self) -> Any:
        actor = self.options.get("ray_actor_options")
        return actor.get("runtime_env") if isinstance(actor, dict) else None

    def with_runtime_env(self, runtime_env: Any) -> Self:
        actor = self.options["ray_actor_options"] | {"runtime_env": runtime_env}
        return replace(self, options=self.options | {"ray_actor_options": actor})

    @property
    def scaling(self) -> dict[str, Any]:
        return {key: value for key, value in self.options.items() if key in SCALING_KEYS}

    @cached_property
    def replica_digest(self) -> str:
        """A hash of what a replica uses. Specs with the same one can be served by the same deployment."""
        keys = self.config.model_dump(mode="json", exclude=_NO_RELOAD)
        revisions = dict(self.revisions)
        if "routes" in keys:
            keys["routes"] = sorted(keys["routes"])  # a replica checks that it has these labels
        if isinstance(self.config, AdapterHostConfig):  # a request brings its adapter, but not its steering
            adapters = self.config.adapters
            keys["adapters"] = {name: each.steering for name, each in adapters.items() if each.steering}
            for adapter in adapters.values():
                revisions.pop(adapter.source, None)
        options = {key: value for key, value in self.options.items() if key not in SCALING_KEYS}
        return digest_of([keys, options, revisions, self.pushed_folder])


def digest_of(value: Any) -> str:
    """Return a short hash of a JSON value. It is the same for 1 and 1.0, as Ray turns one into the other."""
    normal = json.loads(json.dumps(value), parse_int=float)
    return hashlib.sha256(json.dumps(normal, sort_keys=True).encode()).hexdigest()[:16]


def differences(old: Body, new: Body, prefix: str = "") -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each key that differs, by its dotted path. None is the default."""
    found: dict[str, tuple[Any, Any]] = {}
    for key in old | new:
        before, after = old.get(key), new.get(key)
        if (before or after) and all(isinstance(each, dict | None) for each in (before, after)):
            found |= differences(before or {}, after or {}, f"{prefix}{key}.")
        elif before != after and key != "deployment":
            found[f"{prefix}{key}"] = before, after
    return found
