"""Keys, usage and the decision log, through the routes."""

import time
from dataclasses import replace

import pytest

from app.encoders.router.examples import LabelledText, read_examples
from app.errors import RateLimited, RemoteError
from app.gateway.rate_limits import RateLimiter
from app.messages import Delta, Started, TokenCounts
from app.registry.catalog import TeamKey
from app.registry.keys import STALE_AFTER_S
from app.registry.usage import Usage
from tests.registry.in_process import MODELS, adapter_files, bearer, json_lines, serving, zipped

CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}]}


def new_key(admin, name="team", **limits):
    return bearer(admin.post("/v1/keys", json={"name": name} | limits).raise_for_status().json()["key"])


def chat(admin, key, **body):
    return admin.post("/v1/chat/completions", json=CHAT | body, headers=key)


def test_once_a_key_exists_one_is_required_until_the_last_is_purged(admin, tmp_path):
    assert chat(admin, bearer("unused")).status_code == 200
    key = new_key(admin)
    assert [chat(admin, each).status_code for each in (bearer("unused"), key)] == [401, 200]
    assert key["Authorization"][7:].encode() not in (tmp_path / "state/state.db").read_bytes()
    assert admin.post("/v1/keys", json={"name": "more"}, headers=key).status_code == 401

    admin.delete("/v1/keys/team").raise_for_status()
    assert "has been revoked" in chat(admin, key).text
    assert chat(admin, bearer("unused")).status_code == 401
    assert [chat(admin, each).status_code for each in (new_key(admin), key)] == [200, 401]
    admin.delete("/v1/keys/team?purge=true")
    assert chat(admin, bearer("unused")).status_code == 200


@pytest.mark.parametrize("name", ["team", "admin", "api", "anonymous"])
def test_a_name_is_not_given_twice(admin, name):
    new_key(admin)
    assert admin.post("/v1/keys", json={"name": name}).status_code == 400


def test_a_key_sees_and_reaches_only_its_models_and_what_they_choose(admin):
    key = new_key(admin, models=["auto"])
    assert chat(admin, key, model="auto").json()["model"] == "chat"
    assert [model["id"] for model in admin.get("/v1/models", headers=key).json()["data"]] == ["auto"]
    assert list(admin.get("/status", headers=key).json()["models"]) == ["auto"]
    assert 'model="chat"' not in admin.get("/metrics", headers=key).text
    for path, body in {
        "/v1/chat/completions": CHAT,
        "/v1/completions": {"model": "missing", "prompt": "Hi"},
        "/v1/responses": {"model": "chat", "input": "Hi"},
        "/v1/messages/count_tokens": CHAT,
        "/tokenize": CHAT,
        "/v1/embeddings": {"model": "embed", "input": "Hi"},
    }.items():
        assert admin.post(path, json=body, headers=key).status_code == 403, path
    assert admin.post("/embed", json={"texts": ["Hi"]}, headers=key).status_code == 404


@pytest.mark.parametrize(
    ("limit", "allowed"), [({"requests_per_minute": 3}, 3), ({"tokens_per_minute": 10}, 2)]
)
def test_a_key_over_its_rate_is_told_when_to_come_back(admin, limit, allowed):
    key = new_key(admin, **limit)
    *fine, refused = (chat(admin, key) for _ in range(allowed + 1))
    assert {reply.status_code for reply in fine} == {200}
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert 10 < int(refused.headers["Retry-After"]) <= 60
    assert chat(admin, new_key(admin, "other", **limit)).status_code == 200


def test_a_bucket_takes_what_peers_spend_once_and_refills(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("app.gateway.rate_limits.time.monotonic", lambda: now[0])
    key, limiter = TeamKey("team", "d", "", 0, requests_per_minute=10), RateLimiter()

    def admitted(is_batch=False):
        for count in range(100):
            try:
                limiter.admit(key, is_batch)
            except RateLimited:
                return count
        return None

    for spent in (500, 504, 504):  # the first is from before this replica's start
        limiter.update({"peer": {("d", "requests"): spent}}, {"d": key})
    assert (admitted(is_batch=True), admitted()) == (1, 5)
    now[0] += 18
    assert admitted() == 3
    now[0] += 3600
    assert admitted() == 10


def test_only_team_keys_get_a_cache_of_their_own_and_lose_their_priority(tmp_path):
    def sent(admin, key, **body):
        chat(admin, key, priority=-5, **body).raise_for_status()
        return admin.backend.requests[-1].cache_salt, admin.backend.requests[-1].priority

    with serving(tmp_path, api_key="old") as admin:
        one, two = new_key(admin, "one"), new_key(admin, "two")
        assert [sent(admin, bearer("old")), sent(admin, bearer("old"), cache_salt="x")] == [
            (None, -5),
            ("x", -5),
        ]
        salts, priorities = zip(
            *(sent(admin, k, cache_salt=s) for k in (one, two) for s in (None, "x")), strict=True
        )
        assert (len(set(salts) - {None, "x"}), set(priorities)) == (4, {0})
    with serving(tmp_path, share_prefix_cache=True) as admin:
        assert sent(admin, one) == (None, 0)


def test_usage_is_by_key_and_model_and_survives_a_restart(tmp_path):
    with serving(tmp_path) as admin:
        key = new_key(admin)
        chat(admin, key), chat(admin, key, model="auto", stream=True), chat(admin, bearer("admin"))
        admin.post("/v1/embeddings", json={"input": "Hi"}, headers=key)
        admin.post("/tokenize", json=CHAT, headers=key)
        assert len(admin.get("/v1/usage").json()["data"]) == 3
    with serving(tmp_path) as admin:
        chat(admin, key)
        rows = admin.get("/v1/usage", headers=key).json()["data"]
        assert [[row[name] for name in row if name != "day"] for row in rows] == [
            ["team", "chat", 3, 15, 6, 12],
            ["team", "embed", 1, 7, 0, 0],
        ]
        assert admin.get("/v1/usage?key=admin", headers=key).status_code == 403
        assert admin.get("/v1/usage?until=2020-01-01").json()["data"] == []
        assert admin.get("/v1/usage?since=yesterday").json()["error"]["param"] == "since"


def test_a_remote_servers_refusal_is_no_usage(admin):
    started = Started("", 0, 0)  # a remote model sends this before its server has answered
    admin.backend.events = [started, RemoteError("Too long.", status=400)]
    assert chat(admin, {}).status_code == 400
    assert admin.get("/v1/usage").json()["data"] == []

    admin.backend.events = [started, Delta("Hi", [], "stop", totals=TokenCounts(5, 0, 1, 0))]
    chat(admin, {}).raise_for_status()
    [row] = admin.get("/v1/usage").json()["data"]
    assert (row["requests"], row["prompt_tokens"], row["completion_tokens"]) == (1, 5, 1)


def test_usage_that_is_saved_twice_or_out_of_order_counts_once(admin):
    stores, key = admin.registry.stores, ("2030-01-01", "team", "chat")
    for ingress, requests in (("a", 2), ("a", 2), ("a", 1), ("b", 5)):
        stores.usage.save({(*key, ingress): Usage(requests)})
    assert [row["requests"] for row in admin.get("/v1/usage").json()["data"]] == [7]


def test_a_revocation_says_what_is_unconfirmed(admin):
    new_key(admin, "one"), new_key(admin, "two")
    confirmed = {"name": "one", "revoked": True, "unconfirmed_replicas": 0, "warning": None}
    assert admin.delete("/v1/keys/one").json() == confirmed

    gateway = admin.registry.gateway
    update = gateway.update
    gateway.update = lambda snapshot: update(replace(snapshot, unconfirmed_replicas=1))
    reply = admin.delete("/v1/keys/two").json()
    assert reply["unconfirmed_replicas"] == 1
    assert "stops accepting teams' keys within 60 s" in reply["warning"]


def test_an_ingress_that_is_cut_off_for_long_accepts_only_the_keys_of_its_environment(tmp_path):
    with serving(tmp_path, api_key="old") as admin:
        keys, view = (
            (new_key(admin), bearer("old"), bearer("admin"), bearer("x")),
            admin.registry.gateway.view,
        )
        view.fresh_until = time.monotonic()
        assert [chat(admin, key).status_code for key in keys] == [503, 200, 200, 401]
        view.fresh_until += STALE_AFTER_S
        assert [chat(admin, key).status_code for key in keys] == [200, 200, 200, 401]


def decide(admin, text, key=None):
    reply = admin.post("/classify", json={"model": "auto", "input": text}, headers=key)
    return reply.json()["data"][0]["decision_id"]


def label(admin, decision, label, key=None):
    return admin.post("/v1/feedback", json={"decision_id": decision, "label": label}, headers=key)


def test_labelled_decisions_outlast_the_bound_and_export_as_examples(admin, tmp_path):
    routed = chat(admin, None, model="auto").headers["X-Decision-Id"]
    for decision, name in ((routed, "OTHER "), (decide(admin, 'A "b"\nc'), "new"), (decide(admin, "?"), "")):
        label(admin, decision, name).raise_for_status()
    first, *_, last = (decide(admin, f"Text {n}", bearer("x")) for n in range(10))
    assert len(admin.get("/v1/decisions").json()["data"]) == 6
    assert [label(admin, each, "other", bearer("x")).status_code for each in (first, last)] == [404, 400]

    (tmp_path / "feedback.jsonl").write_bytes(admin.get("/v1/decisions/export").content)
    examples = [LabelledText("Hi", "other"), LabelledText('A "b"\nc', "new"), LabelledText("?", "")]
    assert read_examples(tmp_path / "feedback.jsonl") == examples
    label(admin, last, "New").raise_for_status()
    assert json_lines(admin.get("/v1/decisions/export").content)[-1]["label"] == "new"
    assert admin.delete("/v1/decisions").json()["deleted"] == 6


def test_out_of_scope_has_many_spellings_and_blank_is_none_of_them(admin):
    decision = decide(admin, "Hi")
    assert label(admin, decision, " \t").status_code == 400
    assert admin.get("/v1/decisions").json()["data"][0]["feedback"] is None
    for spelling in ("Out of scope", " OUT-OF-SCOPE. ", "None of these", ""):
        assert label(admin, decision, spelling).json()["label"] == "out_of_scope"

    admin.registry.stores.captures.set_feedback(decision, {"label": "Out of scope"}, None)  # as released
    assert json_lines(admin.get("/v1/decisions/export").content) == [{"text": "Hi", "label": ""}]
    states = admin.registry.gateway.view.states
    states["auto"] = replace(states["auto"], info=replace(states["auto"].info, labels=("out of scope",)))
    assert label(admin, decision, "Out of scope").json()["label"] == "Out of scope"
    assert json_lines(admin.get("/v1/decisions/export").content)[0]["label"] == "out of scope"


def test_a_key_labels_only_its_own_decisions_and_reads_none(admin):
    one, two = new_key(admin, "one"), new_key(admin, "two")
    decision = decide(admin, "Hi", one)
    assert [label(admin, decision, "other", key).status_code for key in (two, one, None)] == [404, 200, 200]
    assert {
        admin.get(path, headers=one).status_code for path in ("/v1/decisions", "/v1/decisions/export")
    } == {401}


def test_a_router_logs_nothing_unless_it_is_told_to(tmp_path):
    with serving(tmp_path, models=MODELS | {"auto": MODELS["auto"] | {"decision_log": False}}) as admin:
        assert "X-Decision-Id" not in chat(admin, None, model="auto").headers
        assert admin.get("/v1/decisions").json()["data"] == []


@pytest.mark.parametrize(
    ("path", "body", "counted"),
    [
        ("/similarity", {"query": "a", "documents": ["b"]}, [1]),
        ("/v1/messages/count_tokens", CHAT | {"model": "auto"}, []),
    ],
)
def test_a_route_that_calls_two_models_counts_once_and_before_the_first(admin, path, body, counted):
    key = new_key(admin, requests_per_minute=1)
    assert [admin.post(path, json=body, headers=key).status_code for _ in range(3)] == [200, 429, 429]
    assert len(admin.backend.requests) == 2
    assert [row["requests"] for row in admin.get("/v1/usage").json()["data"]] == counted


def test_a_key_for_one_version_lists_it(admin):
    admin.put("/v1/adapters/sql", content=zipped(adapter_files(1)))
    key = new_key(admin, models=["sql@1"])
    assert [model["id"] for model in admin.get("/v1/models", headers=key).json()["data"]] == ["sql@1"]
    assert [chat(admin, key, model=name).status_code for name in ("sql@1", "sql")] == [200, 403]


def test_one_keys_stored_responses_do_not_evict_anothers(tmp_path):
    with serving(tmp_path, response_store={"max_mib": 0.05}) as admin:
        quiet, busy = new_key(admin, "quiet"), new_key(admin, "busy")
        body = {"model": "chat", "input": "Hi"}
        ids = [
            admin.post("/v1/responses", json=body, headers=key).json()["id"] for key in [quiet] + [busy] * 40
        ]
        found = [admin.get(f"/v1/responses/{ids[n]}", headers=key) for n, key in enumerate((quiet, busy))]
        assert [reply.status_code for reply in found] == [200, 404]
