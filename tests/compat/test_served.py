"""This checkout against each recorded release, in a real server."""

import pytest

from tests.compat import served
from tests.compat.recordings import assert_unchanged, read


@pytest.mark.slow
def test_the_registry_and_the_trained_router_open_whole(release, workspace):
    assert_unchanged(read(release, "served"), served.restore(workspace, release))
