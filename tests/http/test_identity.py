from dataclasses import replace

import pytest

from app.errors import ModelFault, ModelIdentityMismatch
from app.messages import Target
from app.registry.state import RegistrySnapshot
from app.sources.adapter_files import adapter_fingerprint
from tests.http.conftest import READY


@pytest.fixture
def gateway(client):
    return client.app.state.gateway


def test_every_call_says_which_weights_it_expects(client, chat, backend):
    chat(model="sql")
    client.post("/embed", json={"texts": ["a"]})
    client.post("/classify", json={"model": "auto", "input": "a"})
    expected = [adapter_fingerprint("abc", "d"), "abc", "abc"]
    assert [request.target.fingerprint for request in backend.requests] == expected


def test_a_mismatch_makes_the_ingress_refresh_its_view(chat, backend, gateway):
    answer, backend.events = backend.events, [ModelIdentityMismatch("other weights")]

    def learn(name):
        gateway.update(RegistrySnapshot({name: replace(READY, info=replace(READY.info, fingerprint="new"))}))
        backend.events = answer

    gateway.registry.look_up.side_effect = learn
    assert chat().status_code == 200
    assert [request.target for request in backend.requests] == [Target("chat", "abc"), Target("chat", "new")]


@pytest.mark.parametrize(
    ("error", "status", "calls"), [(ModelIdentityMismatch, 404, 4), (ModelFault, 500, 1)]
)
def test_only_a_mismatch_is_retried_and_not_for_ever(chat, backend, error, status, calls):
    backend.events = [error("no")]
    assert chat().status_code == status
    assert len(backend.requests) == calls


def test_an_alias_splits_traffic_by_weight_unless_weights_are_pinned(gateway):
    view = gateway.view
    view.catalog.aliases["prod"] = {"chat": 9, "sql": 1, "embed": 0}
    chosen = [view.resolve_alias(Target("prod")).model for _ in range(5000)]
    assert chosen.count("chat") + chosen.count("sql") == 5000
    assert 350 < chosen.count("sql") < 650  # seven standard deviations
    pinned = Target("prod", view.fingerprint("sql"))
    assert {view.resolve_alias(pinned).model for _ in range(50)} == {"sql"}


def test_an_adapters_system_prompt_yields_to_the_requests(chat, backend, gateway):
    adapters = gateway.view.catalog.adapters
    adapters["sql"] = replace(adapters["sql"], system_prompt="Write SQL.")
    own = [{"role": "developer", "content": "Mine."}]
    for options in ({"model": "sql"}, {"model": "auto"}, {"model": "sql", "messages": own}, {}):
        chat(**options)
    prompts = [request.prompt for request in backend.requests if hasattr(request, "prompt")]
    assert [prompt.messages[0]["content"] for prompt in prompts] == [
        "Write SQL.",
        "Write SQL.",
        "Mine.",
        "Hi",
    ]


def test_admin_routes_are_off_without_their_key(connect):
    reply = connect("k").post("/v1/unload_model", json={"model": "chat"}, headers={"X-Api-Key": "k"})
    assert reply.status_code == 401
    assert "ROUNDHOUSE_ADMIN_KEY" in reply.text
