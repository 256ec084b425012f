"""This checkout against each recorded release, in a real server."""

import pytest

from tests.compat import served
from tests.compat.recordings import assert_unchanged, read


@pytest.mark.slow
def test_the_state_and_the_trained_router_open_whole(release, workspace):
    replies = served.restore(workspace, release)
    assert_unchanged(read(release, "served"), served.comparable(replies))
    if (release / "state").is_dir():  # its versions were pushed from the folders of these adapters
        for version, original in {"sql@1": "one", "sql": "three"}.items():
            pushed, expected = (replies[f"{name}, greedy"]["body"] for name in (version, original))
            assert pushed["system_fingerprint"] == expected["system_fingerprint"]
            assert_unchanged(expected["choices"], pushed["choices"])
        assert replies["unfinished batch"]["body"]["request_counts"] == {
            "total": 2,
            "completed": 1,
            "failed": 1,
        }
