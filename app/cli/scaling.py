"""Finds autoscaling settings that no load could ever trigger."""

import math
from collections.abc import Iterator

from ray.serve.config import AutoscalingConfig
from ray.serve.schema import ServeApplicationSchema

from app.config import Config, GeneratorConfig
from app.deployments.batching import BATCHES_PER_REPLICA
from app.gateway.admission import FAIR_SHARE
from app.main import DEFAULTS


def scaling_warnings(app: ServeApplicationSchema, config: Config) -> Iterator[str]:
    """The autoscaler sees the requests that run or wait in Ray, and none that were refused."""
    for deployment in app.deployments:
        given, model = deployment.model_dump(exclude_unset=True), config.models.get(deployment.name)
        if model is None or not given.get("autoscaling_config"):
            continue
        scaling = AutoscalingConfig(**given["autoscaling_config"])
        _, slots, queue, _ = DEFAULTS[model.kind]
        slots, queue = given.get("max_ongoing_requests", slots), given.get("max_queued_requests", queue)
        waiting = 0 if not model.queue else math.inf if queue < 0 else queue
        target = scaling.get_target_ongoing_requests()
        for replicas in range(max(scaling.min_replicas, 1), scaling.max_replicas):
            limits = {"its slots and queue": replicas * slots + waiting}
            if model.role != "generator":
                limits["its batches in flight"] = replicas * BATCHES_PER_REPLICA
            elif isinstance(model, GeneratorConfig) and (model.adapters or model.adapter_dir):
                limits["the share of one adapter"] = math.ceil(FAIR_SHARE * replicas * slots)
            cause = min(limits, key=limits.__getitem__)
            if limits[cause] <= replicas * target:
                yield (
                    f"Warning: '{deployment.name}' will not scale above {replicas}: the autoscaler sees "
                    f"at most {limits[cause]:g} requests ({cause}). "
                    f"Lower `target_ongoing_requests` from {target:g}."
                )
                break
