"""The application builder, which turns a config into a Ray Serve application."""

import logging
from collections import ChainMap
from typing import Any

from ray import serve

from app import sources
from app.config import INGRESS, REGISTRY, GeneratorConfig, ModelConfig, RemoteConfig, parse_config
from app.deployments import controller
from app.deployments.ingress import DRAIN_S, Ingress
from app.deployments.models import EncoderReplica, GeneratorReplica, RemoteReplica
from app.deployments.pipeline import PipelineReplica
from app.deployments.registry import RegistryReplica
from app.deployments.stages import placement
from app.deployments.state_dir import serve_run_origin
from app.errors import LoadError

_ON_A_GPU = "generator on a GPU"
# Each kind's replica class, and its default max_ongoing_requests, max_queued_requests and num_cpus.
# The CPUs are small, so that any handful of models can be placed on a laptop.
DEFAULTS: dict[str, tuple[type[Any], int, int, float]] = {
    "generator": (GeneratorReplica, 16, 64, 0.25),
    _ON_A_GPU: (GeneratorReplica, 256, 1024, 0.25),
    "embedder": (EncoderReplica, 64, 256, 0.1),
    "reranker": (EncoderReplica, 64, 256, 0.1),
    "remote": (RemoteReplica, 128, 256, 0),
    "router": (EncoderReplica, 16, 256, 0.1),
}
_AFFINITY: dict[str, Any] = {"request_router_class": "app.deployments.placement:AffinityRouter"}
# Three failures in a row make a replica unhealthy, so a hang is noticed in about 12 s. Ray would take 90.
_HEALTH_CHECKS: dict[str, Any] = {"health_check_period_s": 2, "health_check_timeout_s": 3}
_ON_THE_HEAD: dict[str, Any] = {"resources": {"node:__internal_head__": 0.001}}
_NO_ACCESS_LOG = {"enable_access_log": False}  # the ingress logs each request already


def build(args: dict[str, Any]) -> serve.Application:
    """Bind the registry, a deployment for each model, and the ingress in front of them."""
    config = parse_config(args)
    revisions = {name: _pin_revisions(model) for name, model in config.models.items()}
    registry = serve.deployment(
        RegistryReplica,
        name=REGISTRY,
        max_ongoing_requests=1000,
        # The default `state_dir` is on one node, so the registry stays there if others join.
        ray_actor_options={"num_cpus": 0} | ({} if config.state_dir else _ON_THE_HEAD),
        logging_config=_NO_ACCESS_LOG,
        **_HEALTH_CHECKS,
    ).bind(config, serve_run_origin(), dict(ChainMap(*revisions.values())))
    overrides = controller.deployment_overrides(args)
    models = {
        name: _bind_model(name, model, overrides.get(name, {}), revisions[name], registry)
        for name, model in config.models.items()
    }
    ingress: type[Any] = serve.ingress()(Ingress)
    return serve.deployment(
        ingress,
        name=INGRESS,
        max_ongoing_requests=10_000,  # this caps the whole application; each model has limits of its own
        ray_actor_options={"num_cpus": 0},
        graceful_shutdown_timeout_s=DRAIN_S,
        **_HEALTH_CHECKS,
    ).bind(config, models, registry)


def deployment_defaults(model: ModelConfig, overrides: dict[str, Any]) -> tuple[type[Any], int, int, float]:
    """Return a model's row of `DEFAULTS`. `overrides` is its entry under the config's `deployments`."""
    if not isinstance(model, GeneratorConfig):
        return DEFAULTS[model.kind]
    if model.pipeline_stages:
        has_gpu = any("GPU" in bundle for bundle in placement(model, 0)["placement_group_bundles"])
    else:
        gpus = (overrides.get("ray_actor_options") or {}).get("num_gpus")
        has_gpu = model.device == "cuda" or (model.device == "auto" and bool(gpus))
    return DEFAULTS[_ON_A_GPU if has_gpu else model.kind]


def _bind_model(
    name: str,
    model: ModelConfig,
    overrides: dict[str, Any],
    revisions: dict[str, str | None],
    registry: serve.Application,
) -> serve.Application:
    replica, max_ongoing, max_queued, cpus = deployment_defaults(model, overrides)
    pipeline_options: dict[str, Any] = {}
    if isinstance(model, GeneratorConfig) and model.pipeline_stages:
        replica, pipeline_options = PipelineReplica, placement(model, cpus)
    return serve.deployment(
        replica,
        name=name,
        max_ongoing_requests=max_ongoing,
        max_queued_requests=max_queued,
        ray_actor_options={"num_cpus": cpus},
        # Ray polls a full replica for a free slot. Its default pause grows to half a second.
        request_router_config={"initial_backoff_s": 0.01, "max_backoff_s": 0.1}
        | (_AFFINITY if model.kind == "generator" else {}),
        max_constructor_retry_count=2,
        graceful_shutdown_timeout_s=DRAIN_S,
        logging_config=_NO_ACCESS_LOG,
        **(_HEALTH_CHECKS | pipeline_options),
    ).bind(model, revisions, registry)


def wanted_revisions(model: ModelConfig) -> dict[str, str | None]:
    """Every source of the model, with the revision that the config asks of it."""
    if isinstance(model, RemoteConfig):
        return {}
    return dict.fromkeys(model.sources.values()) | {model.source: model.revision}


def _pin_revisions(model: ModelConfig) -> dict[str, str | None]:
    """The hub's commit for each source, so that a replica started next week loads the same weights."""
    pinned: dict[str, str | None] = {}
    steering = model.steering.values() if isinstance(model, GeneratorConfig) else ()
    files = dict.fromkeys(each.source for each in steering if sources.is_hub_file(each.source))
    for source, revision in (files | wanted_revisions(model)).items():
        try:
            pinned[source] = sources.resolve_revision(source, revision)
        except LoadError as error:  # a replica that meets the same error fails only its own model
            logging.getLogger("ray.serve").warning(
                "'%s' is not pinned to a commit: %s", source, error.message
            )
    return pinned
