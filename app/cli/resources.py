"""Works out the Ray resources that a config needs, and checks that this machine has them.

Without the check, Ray would wait forever for a node that has what is missing.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ray._private.resource_and_label_spec import ResourceAndLabelSpec
from ray.serve.schema import ServeApplicationSchema

from app.cli.config_file import ConfigFile
from app.config import INGRESS, REGISTRY, BackendConfig, Config
from app.deployments.binding import Resources, bundles_of, default_resources, initial_replicas
from app.errors import ConfigError

_REMEDIES = {
    "CPU": "Lower `num_cpus`, or have fewer replicas or `pipeline_stages`",
    "GPU": "Lower or remove `num_gpus` (a stage with `device: cuda` takes 1), or have fewer replicas",
    "memory": "Lower `memory`, or have fewer replicas",
}
_CUSTOM_REMEDY = "Remove it from the config, or deploy to a cluster that has it"


@dataclass(frozen=True)
class Requirements:
    """What one deployment needs from Ray."""

    replicas: int  # at startup; 0 if the model starts asleep
    bundles: list[Resources]  # of one replica: its actor's bundle, then one for each pipeline stage
    nodes: int  # the fewest nodes that can hold those replicas
    runtime_env: dict[str, Any]

    @property
    def per_replica(self) -> Resources:
        """The resources of one replica, summed over its bundles."""
        total = Counter[str]()
        for bundle in self.bundles:
            total.update(bundle)
        return dict(total)

    def stage_gpus(self, model: BackendConfig) -> dict[int, float]:
        """Return each pipeline stage's share of a GPU. A model that is not split is stage 0."""
        count = len(getattr(model, "pipeline_stages", ()))
        bundles = self.bundles[1 : count + 1] if count else self.bundles[:1]
        return {stage: bundle.get("GPU", 0) for stage, bundle in enumerate(bundles)}


def deployment_requirements(app: ServeApplicationSchema, config: Config) -> dict[str, Requirements]:
    """Return each deployment's requirements: our defaults, overridden by the file's `deployments`."""
    overrides = {deployment.name: deployment.model_dump(exclude_unset=True) for deployment in app.deployments}
    return {
        name: _requirements(
            default_resources(config.models.get(name)) | overrides.get(name, {}), app.runtime_env
        )
        for name in [*config.models, INGRESS, REGISTRY]
    }


def _requirements(options: dict[str, Any], app_env: dict[str, Any]) -> Requirements:
    actor, replicas = options["ray_actor_options"] or {}, initial_replicas(options)
    bundles = bundles_of(options)
    nodes = math.ceil(replicas / (options.get("max_replicas_per_node") or replicas or 1))
    if options.get("placement_group_strategy") == "STRICT_SPREAD":
        nodes = max(nodes, len(bundles))
    actor_env = actor.get("runtime_env", {})
    variables = app_env.get("env_vars", {}) | actor_env.get("env_vars", {})
    return Requirements(replicas, bundles, nodes, app_env | actor_env | {"env_vars": variables})


def local_resources() -> Resources:
    """Return the resources that Ray will have if it is started on this machine."""
    spec = ResourceAndLabelSpec().resolve(is_head=True, node_ip_address="127.0.0.1")
    return dict(spec.to_resource_dict())


def check_resources(file: ConfigFile, available: Resources) -> list[str]:
    """Raise a ConfigError unless all the initial replicas fit together.

    Returns a warning for each sleeping model that would not fit beside them.
    """
    deployments = [
        pair for app, config in file.applications for pair in deployment_requirements(app, config).items()
    ]
    awake = [(name, needs, needs.replicas) for name, needs in deployments if needs.replicas]
    if problem := next(_shortages(awake, available), None):
        raise ConfigError(f"The config needs {problem}.")
    return [
        f"Warning: '{name}' can never wake. With it, the config needs {problem}."
        for name, needs in deployments
        if not needs.replicas and (problem := next(_shortages([*awake, (name, needs, 1)], available), None))
    ]


def _shortages(deployments: list[tuple[str, Requirements, int]], available: Resources) -> Iterator[str]:
    """Describe what is lacking for these (name, requirements, number of replicas) entries."""
    for resource in dict.fromkeys(resource for _, needs, _ in deployments for resource in needs.per_replica):
        users = [
            (name, count, needs.per_replica[resource])
            for name, needs, count in deployments
            if needs.per_replica.get(resource)
        ]
        needed = round(sum(count * amount for _, count, amount in users), 4)  # Ray's precision
        if resource == "GPU":
            needed = max(needed, sum(count * _min_gpus(needs) for _, needs, count in deployments))
        if needed > (have := available.get(resource, 0)):
            parts = ", ".join(f"{name} {f'{n} x ' if n > 1 else ''}{amount:g}" for name, n, amount in users)
            unit = {"CPU": "CPUs", "GPU": "GPUs", "memory": "bytes"}.get(resource, f"of '{resource}'")
            remedy = _REMEDIES.get(resource, _CUSTOM_REMEDY)
            yield f"{needed:g} {unit} ({parts}), and this machine has {have:g}. {remedy}"
    for name, needs, _ in deployments:
        if needs.nodes > 1:
            yield (
                f"{needs.nodes} nodes for '{name}', and this machine is one. "
                "Remove `max_replicas_per_node` or `STRICT_SPREAD`, or deploy to a cluster"
            )


def _min_gpus(needs: Requirements) -> int:
    """Count the whole GPUs that one replica takes: two bundles of over half a GPU cannot share one."""
    return sum(math.ceil(bundle["GPU"]) for bundle in needs.bundles if bundle.get("GPU", 0) > 0.5)
