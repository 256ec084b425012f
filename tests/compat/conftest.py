import pytest

from tests.compat import models
from tests.compat.recordings import RELEASES


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder of a recorded release."""
    return request.param


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A folder with the tiny models."""
    return models.save_all(tmp_path_factory.mktemp("compat"))
