"""A key's rate, on the routes that reach no model."""

import pytest

from app.gateway import rate_limits
from app.metrics import to_prometheus
from tests.registry.in_process import bearer


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/v1/batches", 200), ("GET", "/metrics", 200), ("POST", "/v1/files", 400), ("POST", "/x", 404)],
)
def test_every_route_is_limited_for_a_key_with_a_rate(admin, monkeypatch, method, path, status):
    monkeypatch.setattr(rate_limits, "OTHER_REQUESTS_PER_MINUTE", 1)
    slow, free = (
        bearer(admin.post("/v1/keys", json={"name": f"k{rate}", "requests_per_minute": rate}).json()["key"])
        for rate in (1, None)
    )
    replies = [admin.request(method, path, headers=key) for key in [slow] * 3 + [free] * 3]
    assert [reply.status_code for reply in replies] == [status, status, 429, status, status, status]
    assert int(replies[2].headers["Retry-After"]) > 0


def test_polling_does_not_use_up_a_keys_requests_to_models(admin):
    key = bearer(admin.post("/v1/keys", json={"name": "a", "requests_per_minute": 1}).json()["key"])
    assert {admin.get("/v1/batches", headers=key).status_code for _ in range(20)} == {200}
    body = {"model": "chat", "prompt": "Hi"}
    assert [admin.post("/v1/completions", json=body, headers=key).status_code for _ in "12"] == [200, 429]


def test_many_models_metrics_are_the_same_in_pieces(admin):
    meter = admin.registry.gateway.meter
    for index in range(35):
        meter.observe("request_seconds", index, model=f"m{index}")
    assert to_prometheus(meter.samples) in admin.get("/metrics").content
