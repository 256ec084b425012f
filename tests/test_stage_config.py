import pytest

from app.config import parse_config
from app.deployments.stages import placement
from app.errors import ConfigError


def generator(stages, **settings):
    model = {"kind": "generator", "source": "base", "pipeline_stages": stages} | settings
    return parse_config({"models": {"big": model}}).generators["big"]


def ranges(*layers):
    return [{"layers": list(pair)} for pair in layers]


@pytest.mark.parametrize(
    ("stages", "settings", "complaint"),
    [
        (ranges((0, 3), (6, 9)), {}, "a gap at layers 4-5"),
        (ranges((1, 3)), {}, "a gap at layers 0"),
        (ranges((0, 5), (4, 9)), {}, "an overlap at layers 4-5"),
        (ranges((0, 5), (6, 2)), {}, "end before they begin"),
        ([*ranges((0, 5)), {}], {}, "for every stage, or for none"),
        ([{"devise": "cpu"}], {}, "did you mean 'device'"),
        (0, {}, "from 1 to 64"),
        (2, {"disk_cache": {"path": "kv"}}, "cannot be combined with 'disk_cache'"),
        (2, {"speculation": {"draft_model": "small"}}, "cannot be combined with 'speculation.draft_model'"),
    ],
)
def test_stages_that_cannot_work_are_config_errors(stages, settings, complaint):
    with pytest.raises(ConfigError, match=complaint):
        generator(stages, **settings)


def test_each_stage_has_a_bundle_for_its_device():
    stages = [{}, {"num_gpus": 0.5}, {"device": "cpu", "num_cpus": 8, "resources": {"memory": 2**30}}]
    assert placement(generator(stages, device="cuda"), 0.1) == {
        "placement_group_bundles": [
            {"CPU": 0.1},
            {"CPU": 0.25, "GPU": 1},
            {"CPU": 0.25, "GPU": 0.5},
            {"CPU": 8, "memory": 2**30},
        ],
        "placement_group_strategy": "PACK",
        "health_check_period_s": 1,
    }
    assert placement(generator(2), 0.1)["placement_group_strategy"] == "SPREAD"
