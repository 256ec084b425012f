"""Shows Serve's autoscaler the requests that wait in the ingress.

Serve counts only the calls on a handle. That leaves out every request that has no slot yet, and counts an
encoder's batch as one. A policy of our own would not help, because a user's `autoscaling_config` replaces it.
"""

from collections.abc import Callable
from typing import Any

from ray.serve._private.metrics_utils import QUEUED_REQUESTS_KEY
from ray.serve.handle import DeploymentHandle


def report_demand(handle: DeploymentHandle[Any], demand: Callable[[], int]) -> None:
    """Make the samples that a handle sends to the autoscaler add up to `demand()`, which any thread may call.

    This changes the samples and not the handle's own count, at which it would start to refuse calls.
    """
    router: Any = handle._init_router()
    metrics = router._asyncio_router._metrics_manager
    add_sample = metrics.metrics_store.add_metrics_point

    def add_with_demand(sample: dict[Any, float], timestamp: float) -> None:
        if QUEUED_REQUESTS_KEY in sample:
            queued = demand() - sum(metrics.num_requests_sent_to_replicas.values())
            sample = {QUEUED_REQUESTS_KEY: max(queued, sample[QUEUED_REQUESTS_KEY])}
        add_sample(sample, timestamp)

    metrics.metrics_store.add_metrics_point = add_with_demand
