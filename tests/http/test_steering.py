"""Steering on its way through each protocol and a router. tests/text has what it does to the model."""

from dataclasses import replace

import pytest

from tests.http.conftest import MODELS
from tests.registry.in_process import serving
from tests.registry.test_batches import finish, line, sdk, start

HEADER = "long;hash=123;scale=0.5"
MESSAGES = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 5},
}
STEERED = MODELS | {"chat": MODELS["chat"] | {"steering": {"long": "a.gguf", "polite": "b.f32"}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_each_protocol_takes_it_and_names_it(client, backend, route, stream):
    body = BODIES[route] | {"model": "chat", "stream": stream}
    assert "X-Steering" not in client.post(route, json=body).headers
    backend.events[0] = replace(backend.events[0], steering=HEADER)
    headers = client.post(route, json=body | {"steering": {"long": 0.5, "polite": 0}}).headers
    assert (headers["X-Steering"], headers["X-Model-Fingerprint"]) == (HEADER, "abc")
    assert [request.steering for request in backend.requests] == [None, {"long": 0.5, "polite": 0}]


@pytest.mark.parametrize("steering", ["long", ["long"], {"long": "1"}, {"long": True}, {"long": 1001}])
def test_it_must_map_names_to_numbers(chat, steering):
    reply = chat(steering=steering)
    assert (reply.status_code, reply.json()["error"]["param"].split(".")[0]) == (400, "steering")


def test_a_route_gives_defaults_and_a_batch_keeps_its_lines_own(tmp_path):
    def route(**steering):
        default = {"model": "chat", "params": {"steering": steering}}
        return admin.patch("/v1/routers/auto", json={"routes": {}, "default": default})

    with serving(tmp_path, models=STEERED) as admin:
        refused = route(lnog=1)
        assert refused.status_code == 400
        assert "the directions of 'chat' are: long, polite" in refused.text
        assert route(long=1, polite=2).status_code == 200
        body = {"model": "auto", "messages": MESSAGES}
        admin.post("/v1/chat/completions", json=body).raise_for_status()
        assert admin.backend.requests[-1].steering == {"long": 1, "polite": 2}

        batch, *_ = finish(sdk(admin), start(sdk(admin), line("a", body | {"steering": {"long": 0}})))
        assert batch.request_counts.completed == 1
        assert admin.backend.requests[-1].steering == {"long": 0, "polite": 2}
