from dataclasses import replace
from urllib.parse import unquote

import pytest

from app.config import Routing
from app.errors import InvalidRequest, ModelUnavailable, Overloaded, QueueTimeout, RemoteError
from app.http.batches import runner
from app.messages import ClassifyRequest, Target
from app.registry.state import RegistrySnapshot
from tests.http.conftest import READY, SQL
from tests.registry.in_process import MODELS, serving
from tests.registry.test_batches import CHAT, finish, line, sdk, start


@pytest.mark.parametrize("router", ["auto", "outer"])
@pytest.mark.parametrize(
    ("probs", "label", "model"),
    [([0.9, 0.1], "数据", "sql"), ([0.55, 0.45], "数据", "chat"), ([0.2, 0.8], "other", "chat")],
)
def test_a_confident_label_takes_its_route_and_all_else_the_default(
    chat, backend, router, probs, label, model
):
    backend.probs = probs
    response = chat(model=router)

    assert response.json()["model"] == backend.requests[-1].target.model == model
    assert unquote(response.headers["X-Route-Label"]) == label
    assert float(response.headers["X-Route-Confidence"]) == max(probs)
    is_unsure = max(probs) < 0.6
    assert response.headers.get("X-Route-Below-Threshold") == ("0.6000" if is_unsure else None)


def test_the_last_user_turn_is_judged_and_a_pin_applies_to_the_model_that_answers(chat, backend):
    turns = [("user", "first"), ("assistant", "reply"), ("user", "second"), ("system", "note")]
    chat({"X-Model-Fingerprint": "abc"}, model="auto", messages=[{"role": r, "content": c} for r, c in turns])

    assert backend.requests[0] == ClassifyRequest(Target("auto", "abc"), ["second"], truncate=True)
    assert backend.requests[1].target == replace(SQL, fingerprint="abc")


def test_batched_prompts_are_judged_in_one_call_and_must_agree(client, backend):
    agreed = client.post("/v1/completions", json={"model": "auto", "prompt": ["a", "b"]})
    assert (agreed.json()["model"], backend.requests[0].texts, len(backend.requests)) == (
        "sql",
        ["a", "b"],
        2,
    )

    split = client.post("/v1/completions", json={"model": "auto", "prompt": ["a", "other"]})
    assert split.status_code == 400
    assert "different models (chat, sql)" in split.json()["error"]["message"]


def test_token_ids_cannot_be_routed(client):
    response = client.post("/v1/completions", json={"model": "auto", "prompt": [1, 2]})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")


@pytest.mark.parametrize(("router", "route"), [("auto", "sql"), ("judge", None)])
def test_classify_shows_the_decision(client, router, route):
    response = client.post("/classify", json={"model": router, "input": "text"})
    decision = {
        "index": 0,
        "label": "数据",
        "probs": pytest.approx([0.9, 0.1]),
        "confident": True,
        "route": route,
    }

    assert response.json() == {"labels": ["数据", "other"], "data": [decision]}
    assert response.headers["X-Model-Fingerprint"] == "abc"


@pytest.fixture
def gateway(client):
    return client.app.state.gateway


def test_a_router_that_uses_context_gets_the_history_and_the_features(chat, client, backend, gateway):
    assert client.post("/classify", json={"model": "auto", "input": "x", "history": ["a"]}).status_code == 400
    gateway.update(RegistrySnapshot({"auto": replace(READY, info=replace(READY.info, uses_history=True))}))
    turns = [("system", "note"), ("user", "first"), ("assistant", "reply"), ("user", "second")]
    messages = [{"role": role, "content": content} for role, content in turns]
    chat(model="auto", messages=messages, router_features=[1, 0.5])
    assert (backend.requests[0].history, backend.requests[0].features) == ("first\nreply", (1, 0.5))

    asked = {
        "model": "auto",
        "input": "second",
        "history": messages[:3],
        "features": [1, 0.5],
        "truncate": True,
    }
    assert client.post("/classify", json=asked).status_code == 200
    assert len(backend.requests) == 2, "it is the same question, so the answer is remembered"


def test_a_decision_is_forgotten_with_its_weights_but_not_with_its_routes(chat, backend, gateway):
    assert chat(model="auto").json()["model"] == "sql"
    gateway.view.catalog.routing["auto"] = Routing(
        routes={"数据": "sql"}, default="chat", min_confidence=0.95
    )
    assert chat(model="auto").json()["model"] == "chat"
    gateway.update(RegistrySnapshot({"auto": replace(READY, info=replace(READY.info, fingerprint="new"))}))
    chat(model="auto")
    asked = [r.target.fingerprint for r in backend.requests if isinstance(r, ClassifyRequest)]
    assert asked == ["abc", "new"]


@pytest.mark.parametrize(("configured", "model"), [(None, "chat"), (0.6, "sql")])
def test_the_configs_threshold_wins_over_the_calibrated_one(chat, gateway, backend, configured, model):
    gateway.view.catalog.routing["auto"] = Routing(
        routes={"数据": "sql"}, default="chat", min_confidence=configured
    )
    backend.min_confidence = 0.95
    assert chat(model="auto").json()["model"] == model


def disable_router(backend, gateway, trouble, **config):
    models = gateway.config.models
    models["auto"] = models["auto"].model_copy(update=config)
    if isinstance(trouble, str):
        gateway.update(RegistrySnapshot({"auto": replace(READY, phase=trouble, replicas=0)}))
    else:
        backend.failures["auto"] = trouble


@pytest.mark.parametrize("router", ["auto", "outer"])
@pytest.mark.parametrize(
    ("trouble", "status"),
    [(Overloaded("full"), 429), (ModelUnavailable("died"), 503), ("unloaded", 503), ("failed", 503)],
)
def test_without_its_router_a_chat_reaches_no_model(chat, backend, gateway, router, trouble, status):
    disable_router(backend, gateway, trouble)
    assert chat(model=router).status_code == status
    assert all(isinstance(request, ClassifyRequest) for request in backend.requests)


def test_a_chat_waits_for_a_router_that_is_loading(chat, backend, gateway):
    disable_router(backend, gateway, "loading")
    assert chat(model="auto").json()["model"] == "sql"


@pytest.mark.parametrize("trouble", [Overloaded("full"), ModelUnavailable("died"), "loading", "unloaded"])
def test_a_router_may_be_set_to_give_way_to_its_default_and_says_so(chat, backend, gateway, trouble):
    disable_router(backend, gateway, trouble, when_unavailable="default")
    response = chat(model="auto")
    assert (response.json()["model"], response.headers["X-Route-Fallback"]) == ("chat", "auto")
    assert "X-Route-Label" not in response.headers


@pytest.mark.parametrize(
    ("error", "status"),
    [(Overloaded("x"), 200), (QueueTimeout("x"), 200), (RemoteError("x"), 200), (InvalidRequest("x"), 400)],
)
def test_a_fallback_answers_for_an_outage_but_not_for_a_bad_request(chat, backend, gateway, error, status):
    gateway.view.catalog.routing["auto"] = Routing(default={"model": "sql", "fallbacks": ["chat"]})
    backend.failures["sql"] = error
    response = chat(model="auto")
    assert response.status_code == status
    if status == 200:
        assert (response.json()["model"], response.headers["X-Route-Fallback"]) == ("chat", "sql")


def test_a_routes_parameters_fill_in_what_the_request_leaves_unsaid(chat, backend, gateway):
    params = {"temperature": 0.2, "top_p": 0.5, "max_tokens": 9, "enable_thinking": True}
    gateway.view.catalog.routing["auto"] = Routing(default={"model": "chat", "params": params})
    chat(model="auto", top_p=0.9)
    asked = backend.requests[-1]
    assert (asked.sampling.temperature, asked.sampling.top_p, asked.max_tokens) == (0.2, 0.9, 9)
    assert (asked.prompt.template_kwargs, "temperature" in asked.unset) == ({"enable_thinking": True}, False)
    chat(model="auto", reasoning_effort="none")
    assert backend.requests[-1].prompt.template_kwargs == {"enable_thinking": False}


def test_rerank_gives_the_best_first(client):
    body = {"model": "rank", "query": "q", "documents": ["b", "ccc", "aa"], "top_n": 2}
    results = client.post("/v1/rerank", json=body).json()["results"]
    assert results == [{"index": 1, "relevance_score": 3}, {"index": 2, "relevance_score": 2}]


@pytest.mark.parametrize("when_unavailable", ["wait", "default"])
def test_a_batchs_line_says_what_it_went_without(tmp_path, monkeypatch, when_unavailable):
    monkeypatch.setattr(runner, "_RETRY_WAITS_S", (0, 0))
    models = MODELS | {"auto": MODELS["auto"] | {"when_unavailable": when_unavailable}}
    with serving(tmp_path, models=models) as admin:
        admin.backend.failures["auto"] = ModelUnavailable("It was unloaded.")
        body = CHAT | {"model": "auto", "verbosity": "low"}
        _, results, errors = finish(sdk(admin), start(sdk(admin), line("a", body)))
    if when_unavailable == "wait":
        assert (results, errors[0]["response"]["status_code"]) == ([], 503)
    else:
        assert results[0]["response"]["headers"] == {"x-ignored": "verbosity", "x-route-fallback": "auto"}


def test_a_stored_route_opens_with_or_without_steering():
    stored = Routing.model_validate_json('{"default": {"model": "chat", "params": {"max_tokens": 9}}}')
    assert stored.default.params.steering == {}
    assert Routing.model_validate_json(stored.model_dump_json()).model_dump() == stored.model_dump()
