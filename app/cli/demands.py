"""What each deployment asks of Ray, once the file's `deployments` have overridden our defaults."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from ray.serve.config import AutoscalingConfig
from ray.serve.schema import ServeApplicationSchema

from app.config import INGRESS, REGISTRY, Config, GeneratorConfig
from app.deployments.stages import placement
from app.main import DEFAULTS

Resources = dict[str, float]


@dataclass(frozen=True)
class Demand:
    replicas: int  # at the start; 0 if it sleeps
    bundles: list[Resources]  # of one replica: its own, then its stages'
    nodes: int  # the fewest that can hold those replicas
    runtime_env: dict[str, Any]

    @property
    def of_replica(self) -> Resources:
        total = Counter[str]()
        for bundle in self.bundles:
            total.update(bundle)
        return dict(total)


def demands(app: ServeApplicationSchema, config: Config) -> dict[str, Demand]:
    given = {deployment.name: deployment.model_dump(exclude_unset=True) for deployment in app.deployments}
    return {
        name: _demand(_defaults(name, config) | given.get(name, {}), app.runtime_env)
        for name in [*config.models, INGRESS, REGISTRY]
    }


def _defaults(name: str, config: Config) -> dict[str, Any]:
    model = config.models.get(name)
    cpus = DEFAULTS[model.kind][3] if model else 0
    split = placement(model, cpus) if isinstance(model, GeneratorConfig) and model.pipeline_stages else {}
    return {"ray_actor_options": {"num_cpus": cpus}} | split


def _demand(options: dict[str, Any], app_env: dict[str, Any]) -> Demand:
    actor, replicas = options["ray_actor_options"] or {}, _replicas(options)
    bundles = options.get("placement_group_bundles") or [_actor_bundle(actor)]
    nodes = -(-replicas // (options.get("max_replicas_per_node") or replicas or 1))
    if options.get("placement_group_strategy") == "STRICT_SPREAD":
        nodes = max(nodes, len(bundles))
    own_env = actor.get("runtime_env", {})
    variables = app_env.get("env_vars", {}) | own_env.get("env_vars", {})
    return Demand(replicas, bundles, nodes, app_env | own_env | {"env_vars": variables})


def _replicas(options: dict[str, Any]) -> int:
    if options.get("autoscaling_config"):
        scaling = AutoscalingConfig(**options["autoscaling_config"])
        return max(scaling.min_replicas, scaling.initial_replicas or 0)
    count = options.get("num_replicas")
    return count if isinstance(count, int) else 1


def _actor_bundle(actor: dict[str, Any]) -> Resources:
    cpus = 1 if actor.get("num_cpus") is None else actor["num_cpus"]
    bundle = {"CPU": cpus, "GPU": actor.get("num_gpus"), "memory": actor.get("memory")}
    if kind := actor.get("accelerator_type"):
        bundle[f"accelerator_type:{kind}"] = 0.001  # Ray's way of asking for it
    return {name: amount for name, amount in (bundle | actor.get("resources", {})).items() if amount}
