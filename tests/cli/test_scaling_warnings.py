import pytest
from ray.serve.schema import ServeApplicationSchema

from app.cli.config_file import scaling_warnings
from app.config import parse_config


@pytest.mark.parametrize(
    ("model", "deployment", "target", "warning"),
    [
        ({"kind": "generator"}, {}, 12, None),
        (
            {"kind": "generator"},
            {"max_queued_requests": 4},
            20,
            "above 1: its slots and queue hold at most 20",
        ),
        ({"kind": "generator"}, {"max_queued_requests": 6}, 20, "above 2"),
        ({"kind": "generator", "queue": False}, {}, 16, "slots and queue"),
        ({"kind": "generator", "adapters": {"a": "org/a"}}, {}, 24, None),
        ({"kind": "embedder"}, {}, 3, None),
        ({"kind": "embedder"}, {}, 320, "at most 320"),
    ],
)
def test_a_target_that_no_load_can_reach_is_pointed_out(model, deployment, target, warning):
    scaling = {"min_replicas": 0, "max_replicas": 3, "target_ongoing_requests": target}
    app = ServeApplicationSchema(
        import_path="a:b", deployments=[{"name": "m", "autoscaling_config": scaling} | deployment]
    )
    warnings = list(scaling_warnings(app, parse_config({"models": {"m": model | {"source": "org/m"}}})))
    assert [warning in line for line in warnings] == ([True] if warning else [])
