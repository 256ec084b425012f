import pytest

from app.gateway import batch_jobs
from app.http.batches import runner
from tests.registry.in_process import serving


@pytest.fixture
def admin(tmp_path, monkeypatch):
    monkeypatch.setattr(batch_jobs, "_PERIOD_S", 0.02)
    monkeypatch.setattr(runner, "_RETRY_WAITS_S", (0, 0))
    with serving(tmp_path / "state") as client:
        yield client
