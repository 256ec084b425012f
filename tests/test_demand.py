"""What Ray's own metrics manager reports to the autoscaler. tests/e2e/test_scaling.py has the effect."""

from unittest.mock import Mock

import pytest
from ray.serve._private.common import RUNNING_REQUESTS_KEY, DeploymentID, ReplicaID
from ray.serve._private.router import RouterMetricsManager
from ray.serve.config import AutoscalingConfig

from app.deployments.ray_patches import report_demand


@pytest.mark.parametrize(("demand", "total"), [(40, 40), (0, 3)])
def test_a_handle_reports_the_demand_and_never_less_than_its_own_calls(demand, total):
    deployment, handle = DeploymentID("chat", "roundhouse"), Mock()
    metrics = RouterMetricsManager(deployment, "handle", "actor", *(Mock() for _ in range(6)))
    metrics._deployment_config = Mock(autoscaling_config=AutoscalingConfig())
    handle._init_router()._asyncio_router._metrics_manager = metrics
    report_demand(handle, lambda: demand)
    metrics.inc_num_queued_requests()
    for replica in "ab":
        metrics.inc_num_running_requests_for_replica(ReplicaID(replica, deployment))

    metrics._add_autoscaling_metrics_point()
    report = metrics._get_metrics_report()
    series = [report.queued_requests, *report.metrics[RUNNING_REQUESTS_KEY].values()]
    assert sum(each[-1].value for each in series) == total
    assert metrics.num_queued_requests == 1  # the count at which the handle refuses calls
