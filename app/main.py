"""The application builder, which turns a config into a Ray Serve application."""

import logging
from typing import Any

from ray import serve

from app import sources
from app.config import INGRESS, REGISTRY, ModelConfig, parse_config
from app.config.spec import ModelSpec
from app.deployments import serve_api
from app.deployments.binding import DRAIN_S, HEALTH_CHECKS, NO_ACCESS_LOG, bind_model
from app.deployments.ingress import Ingress
from app.deployments.registry import RegistryReplica
from app.deployments.state_dir import serve_run_origin
from app.errors import LoadError
from app.registry.models import ConfiguredModels
from app.sources.revisions import sources_to_pin

_ON_THE_HEAD: dict[str, Any] = {"resources": {"node:__internal_head__": 0.001}}


def build(args: dict[str, Any]) -> serve.Application:
    """Bind the registry, a deployment for each model, and the ingress in front of them."""
    config, overrides = parse_config(args), serve_api.deployment_overrides(args)
    specs = {
        name: ModelSpec(model, overrides.get(name, {}), _pin_revisions(model))
        for name, model in config.models.items()
    }
    registry = serve.deployment(
        RegistryReplica,
        name=REGISTRY,
        max_ongoing_requests=1000,
        # The default `state_dir` is on one node, so the registry stays there if others join.
        ray_actor_options={"num_cpus": 0} | ({} if config.state_dir else _ON_THE_HEAD),
        logging_config=NO_ACCESS_LOG,
        **HEALTH_CHECKS,
    ).bind(ConfiguredModels(config, specs), serve_run_origin())
    ingress: type[Any] = serve.ingress()(Ingress)
    return serve.deployment(
        ingress,
        name=INGRESS,
        max_ongoing_requests=10_000,  # this caps the whole application; each model has limits of its own
        ray_actor_options={"num_cpus": 0},
        graceful_shutdown_timeout_s=DRAIN_S,
        **HEALTH_CHECKS,
    ).bind(config, registry, [bind_model(name, spec, registry) for name, spec in specs.items()])


def _pin_revisions(model: ModelConfig) -> dict[str, str | None]:
    pinned: dict[str, str | None] = {}
    for source, revision in sources_to_pin(model).items():
        try:
            pinned[source] = sources.resolve_revision(source, revision)
        except LoadError as error:  # a replica that meets the same error fails only its own model
            logging.getLogger("ray.serve").warning(
                "'%s' is not pinned to a commit: %s", source, error.message
            )
    return pinned
