from dataclasses import replace
from urllib.parse import unquote

import pytest

from app.messages import ClassifyRequest, Target
from tests.api.conftest import SQL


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
    assert response.headers["X-Model-Fingerprint"] == "123"
