"""Turns a model's spec into a Serve deployment, and works out the resources that it needs."""

from typing import Any

from ray import serve
from ray.serve.config import AutoscalingConfig

from app.config import GeneratorConfig, ModelConfig
from app.config.spec import ModelSpec
from app.deployments.models import DelegatingReplica, EncoderReplica, GeneratorReplica, RemoteReplica
from app.deployments.pipeline import PipelineReplica
from app.deployments.stages import placement

Resources = dict[str, float]

DRAIN_S = 3600  # for a replica that is stopped to finish its streams; Ray would give it 20
_ON_A_GPU, _DELEGATING = "generator on a GPU", "router with a classifier"
# Each kind's replica class, and its default max_ongoing_requests, max_queued_requests and num_cpus.
# The CPUs are small, so that any handful of models can be placed on a laptop.
DEFAULTS: dict[str, tuple[type[Any], int, int, float]] = {
    "generator": (GeneratorReplica, 16, 64, 0.25),
    _ON_A_GPU: (GeneratorReplica, 256, 1024, 0.25),
    "embedder": (EncoderReplica, 64, 256, 0.1),
    "reranker": (EncoderReplica, 64, 256, 0.1),
    "remote": (RemoteReplica, 128, 256, 0),
    _DELEGATING: (DelegatingReplica, 16, 256, 0.1),
    "router": (EncoderReplica, 16, 256, 0.1),
}
_AFFINITY: dict[str, Any] = {"request_router_class": "app.deployments.placement:AffinityRouter"}
# Three failures in a row make a replica unhealthy, so a hang is noticed in about 12 s. Ray would take 90.
HEALTH_CHECKS: dict[str, Any] = {"health_check_period_s": 2, "health_check_timeout_s": 3}
NO_ACCESS_LOG = {"enable_access_log": False}  # the ingress logs each request already


def deployment_defaults(model: ModelConfig, overrides: dict[str, Any]) -> tuple[type[Any], int, int, float]:
    """Return a model's row of `DEFAULTS`. `overrides` is its entry under the config's `deployments`."""
    if not isinstance(model, GeneratorConfig):
        return DEFAULTS[_DELEGATING if getattr(model, "classifier", None) else model.kind]
    if model.pipeline_stages:
        has_gpu = any("GPU" in bundle for bundle in placement(model, 0)["placement_group_bundles"])
    else:
        gpus = (overrides.get("ray_actor_options") or {}).get("num_gpus")
        has_gpu = model.device == "cuda" or (model.device == "auto" and bool(gpus))
    return DEFAULTS[_ON_A_GPU if has_gpu else model.kind]


def bind_model(deployment: str, spec: ModelSpec, registry: Any) -> serve.Application:
    """Bind a deployment with our default options. Serve applies the spec's own options on top."""
    replica, max_ongoing, max_queued, _ = deployment_defaults(spec.config, spec.options)
    options = default_resources(spec.config)
    return serve.deployment(
        PipelineReplica if "placement_group_bundles" in options else replica,
        name=deployment,
        max_ongoing_requests=max_ongoing,
        max_queued_requests=max_queued,
        # Ray polls a full replica for a free slot. Its default pause grows to half a second.
        request_router_config={"initial_backoff_s": 0.01, "max_backoff_s": 0.1}
        | (_AFFINITY if spec.config.kind == "generator" else {}),
        max_constructor_retry_count=2,
        graceful_shutdown_timeout_s=DRAIN_S,
        logging_config=NO_ACCESS_LOG,
        **(HEALTH_CHECKS | options),
    ).bind(spec, registry)


def default_resources(model: ModelConfig | None) -> dict[str, Any]:
    """Return our default for Ray's options that reserve resources. The ingress and the registry need none."""
    cpus = DEFAULTS[model.kind][3] if model else 0
    pipeline = placement(model, cpus) if isinstance(model, GeneratorConfig) and model.pipeline_stages else {}
    return {"ray_actor_options": {"num_cpus": cpus}} | pipeline


def bundles_of(options: dict[str, Any]) -> list[Resources]:
    """Return what one replica reserves: its actor's bundle, and then one for each pipeline stage."""
    if bundles := options.get("placement_group_bundles"):
        return list(bundles)
    actor = options["ray_actor_options"] or {}
    cpus = 1 if actor.get("num_cpus") is None else actor["num_cpus"]
    bundle = {"CPU": cpus, "GPU": actor.get("num_gpus"), "memory": actor.get("memory")}
    if kind := actor.get("accelerator_type"):
        bundle[f"accelerator_type:{kind}"] = 0.001  # how Ray requests an accelerator type
    return [{name: amount for name, amount in (bundle | actor.get("resources", {})).items() if amount}]


def initial_replicas(options: dict[str, Any]) -> int:
    """Return how many replicas a deployment starts with. That is 0 if it starts asleep."""
    if options.get("autoscaling_config"):
        scaling = AutoscalingConfig(**options["autoscaling_config"])
        return max(scaling.min_replicas, scaling.initial_replicas or 0)
    count = options.get("num_replicas")
    return count if isinstance(count, int) else 1
