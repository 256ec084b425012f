"""A parameter of one protocol or server, sent to another protocol's route, is done or refused."""

from dataclasses import replace

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from app.messages import Constraint, Started
from tests.http.scripts import CALLING
from tests.http.test_unexpected_input import BASE, CHAT, MESSAGES, RESPONSES, post

COMPLETIONS = "/v1/completions"
CHATS = [CHAT, RESPONSES, MESSAGES]
SCHEMA = {"type": "integer"}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
EMBEDDERS = {
    "/v1/embeddings": {"input": "a"},
    "/embed": {"texts": ["a"]},
    "/v2/embed": {"texts": ["a"]},
    "/": {"inputs": "a"},
    "/similarity": {"inputs": {"source_sentence": "a", "sentences": ["b"]}},
}
RERANKERS = {
    "/v1/rerank": {"query": "q", "documents": ["a", "abc"]},
    "/v2/rerank": {"query": "q", "documents": ["a", "abc"]},
    "/rerank": {"query": "q", "texts": ["a", "abc"]},
}
ENCODERS = [
    *(EMBEDDERS | RERANKERS).items(),
    ("/similarity", {"query": "a", "documents": ["b"]}),
    ("/predict", {"inputs": ["q", "a"]}),
]
ROUTERS = [("/classify", {"model": "auto", "input": "a"}), ("/predict", {"inputs": "a"})]


@pytest.fixture
def asked(connect, backend):
    """Return the request that reaches the model. The server is strict, so nothing was passed over."""

    def asked(route, body):
        response = connect(strict_requests=True).post(route, json=BASE.get(route, {}) | body)
        assert response.status_code == 200, response.text
        return backend.requests[-1]

    return asked


@pytest.mark.parametrize("route", [*CHATS, COMPLETIONS])
def test_every_generation_route_stops_and_samples_in_any_dialect(asked, route):
    request = asked(route, {"stop": "a", "stop_sequences": ["b"], "repeat_penalty": 1.5, "seed": -1})
    assert (request.stop, request.sampling.repetition_penalty, request.sampling.seed) == (
        ("a", "b"),
        1.5,
        None,
    )
    assert "repetition_penalty" not in request.unset
    for name in ("max_tokens", "max_output_tokens", "max_new_tokens", "n_predict"):
        assert asked(route, {"max_tokens": None, name: 7}).max_tokens == 7
    assert asked(route, {"max_tokens": 5, "max_completion_tokens": 7}).max_tokens == 7
    assert asked(route, {"max_tokens": None, "n_predict": -1}).max_tokens is None


@pytest.mark.parametrize("route", [*CHATS, COMPLETIONS])
@pytest.mark.parametrize(
    ("body", "constraint"),
    [
        ({"grammar": 'root ::= "a"'}, Constraint("grammar", 'root ::= "a"', "grammar")),
        ({"json_schema": SCHEMA, "grammar": ""}, Constraint("json", SCHEMA, "json_schema")),
        ({"json_schema": {"name": "n", "schema": SCHEMA}}, Constraint("json", SCHEMA, "json_schema", False)),
        ({"guided_regex": "a+"}, Constraint("regex", "a+", "guided_regex")),
        (
            {"response_format": {"type": "json_object"}},
            Constraint("json", {"type": "object"}, "response_format", False),
        ),
    ],
)
def test_every_generation_route_takes_every_constraint(asked, route, body, constraint):
    assert asked(route, body).constraint == constraint


@pytest.mark.parametrize("route", CHATS)
def test_every_chat_route_takes_a_system_prompt_a_format_and_truncation(asked, route):
    blocks = [{"type": "text", "text": "Be brief."}]
    for body in ({"system": "Be brief."}, {"system": blocks}, {"instructions": "Be brief."}):
        assert asked(route, body).prompt.messages[0] == {"role": "system", "content": "Be brief."}
    for body in (
        {"text": {"format": FORMAT}},
        {"output_config": {"format": FORMAT}},
        {"output_format": FORMAT},
    ):
        assert asked(route, body).constraint.value == SCHEMA
    request = asked(route, {"truncation": "auto", "parallel_tool_calls": False})
    assert (request.drops_old_turns, request.truncate_prompt_tokens) == (True, None)
    assert not request.tool_choice.parallel


@pytest.mark.parametrize("route", CHATS)
@pytest.mark.parametrize(
    ("body", "enabled", "budget"),
    [
        ({"enable_thinking": False}, False, None),
        ({"enable_thinking": True, "thinking_budget_tokens": 9}, True, 9),
        ({"enable_thinking": True, "reasoning_budget_tokens": -1}, True, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, True, 9),
        ({"reasoning": {"enabled": True, "max_tokens": 9}}, True, 9),
        ({"reasoning": {"effort": "low"}}, True, 512),
        ({"reasoning_effort": "none"}, False, None),
        ({"output_config": {"effort": "low"}}, True, 512),
    ],
)
def test_every_chat_route_takes_every_switch_for_reasoning(asked, route, body, enabled, budget):
    request = asked(route, body)
    assert (request.prompt.template_kwargs, request.thinking_budget) == ({"enable_thinking": enabled}, budget)


@pytest.mark.parametrize("route", CHATS)
@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_is_left_out_on_request(client, backend, route, stream):
    backend.events = CALLING
    assert "cities." in post(client, route, {"stream": stream}).text
    hidden = post(client, route, {"stream": stream, "include_reasoning": False}).text
    assert ("cities." in hidden, "look." in hidden) == (False, True)


def test_tokens_are_counted_for_the_prompt_that_would_run(asked):
    body = {"system": "Be brief.", "enable_thinking": True}
    for route in ("/tokenize", "/v1/messages/count_tokens"):
        assert asked(route, BASE[CHAT] | body)[1] == asked(CHAT, body).prompt


@pytest.mark.parametrize("route", [*CHATS, COMPLETIONS])
@pytest.mark.parametrize(
    "body",
    [
        {"lora_request": {"lora_name": "sql"}},
        {"lora": [{"id": 0, "scale": 1}]},
        {"structural_tag": "{}"},
        {"mirostat": 2},
        {"typical_p": 0.5},
        {"dry_multiplier": 0.8},
        {"logprob_token_ids": [1]},
        {"moderation": {"model": "m"}},
        {"thread": {"type": "continue"}},
        {"repeat_last_n": 64, "repeat_penalty": 1.1},
        {"n_predict": 3, "max_tokens": 4},
        {"mirostatt": 2},
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(client, route, body):
    response = post(client, route, body)
    assert (response.status_code, f"'{next(iter(body))}'" in response.text) == (400, True), response.text


@pytest.mark.parametrize(
    ("route", "body", "way_round"),
    [
        (COMPLETIONS, {"system": "Be brief."}, "use /v1/chat/completions"),
        (COMPLETIONS, {"enable_thinking": False}, "use /v1/chat/completions"),
        (RESPONSES, {"n": 2}, "use /v1/chat/completions"),
        (MESSAGES, {"logprobs": True}, "on /v1/chat/completions"),
        (CHAT, {"previous_response_id": "resp_1"}, "on /v1/responses"),
        (CHAT, {"structured_outputs": {"json": SCHEMA, "whitespace_pattern": " *"}}, "use a 'grammar'"),
        (CHAT, {"n_predict": 0}, "'n_predict'"),
    ],
)
def test_what_another_route_does_is_refused_with_the_way_round(client, route, body, way_round):
    response = post(client, route, body)
    assert (response.status_code, way_round in response.text) == (400, True), response.text


def test_llama_servers_defaults_are_accepted(asked):
    body = {"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "dry_multiplier": 0, "dry_base": 1.75}
    body |= {"repeat_last_n": 64, "repeat_penalty": 1.0, "cache_prompt": True, "n_keep": 0, "lora": []}
    assert asked(CHAT, body).sampling == asked(CHAT, {}).sampling


@pytest.mark.parametrize("route", [*CHATS, COMPLETIONS])
def test_no_parameter_of_the_sdks_is_unknown(connect, route):
    sdks = (
        chat_create_params.CompletionCreateParamsBase,
        completion_create_params.CompletionCreateParamsBase,
        ResponseCreateParamsBase,
        MessageCreateParamsBase,
    )
    client = connect(strict_requests=True)
    for name in {name for parameters in sdks for name in parameters.__annotations__}:
        assert "unknown parameter" not in post(client, route, {name: 0.5}).text.lower(), name
    for name in embedding_create_params.EmbeddingCreateParams.__annotations__:
        assert "unknown parameter" not in post(client, "/v1/embeddings", {name: 0.5}).text.lower(), name


@pytest.mark.parametrize(("route", "body"), ENCODERS)
@pytest.mark.parametrize(
    ("options", "cut"),
    [
        ({"truncate": False}, (False, False, None)),
        ({"truncate": "NONE"}, (False, False, None)),
        ({"truncate": "START"}, (True, True, None)),
        ({"truncate": True, "truncation_direction": "Left"}, (True, True, None)),
        ({"parameters": {"truncate": True, "truncation_direction": "Left"}}, (True, True, None)),
        ({"truncate_prompt_tokens": 9, "truncation_side": "left"}, (True, True, 9)),
        ({"max_tokens": 9, "truncate": False}, (False, False, 9)),
    ],
)
def test_every_encoder_route_truncates_as_it_is_asked(asked, route, body, options, cut):
    request = asked(route, body | options)
    assert (request.truncate, request.truncate_left, request.max_tokens) == cut


@pytest.mark.parametrize(("route", "body"), ENCODERS + ROUTERS)
def test_every_encoder_route_reports_a_cut(client, backend, monkeypatch, route, body):
    async def cutting(request, on_start):
        return replace(await call(request, on_start), truncated=1)

    assert "X-Truncated" not in client.post(route, json=body).headers
    call = backend.call
    monkeypatch.setattr(backend, "call", cutting)
    response = client.post(route, json=body | {"truncate": True})
    assert response.headers["X-Truncated"] == ("2" if route == "/similarity" and "query" in body else "1")
    if route.startswith("/v2"):
        assert "were cut" in response.json()["meta"]["warnings"][0]


@pytest.mark.parametrize("route", [*CHATS, COMPLETIONS])
def test_every_generation_route_reports_a_cut(client, backend, route):
    assert "X-Truncated" not in post(client, route, {}).headers
    backend.events[0] = Started("abc", 5, 2, truncated=1)
    assert post(client, route, {"stream": True}).headers["X-Truncated"] == "1"


@pytest.mark.parametrize(("route", "body"), EMBEDDERS.items())
def test_every_embedding_route_takes_a_prompt_and_dimensions(asked, route, body):
    request = asked(route, body | {"input_type": "passage", "output_dimension": 2})
    assert (request.prompt_name, request.dimensions) == ("document", 2)
    request = asked(route, body | {"prompt_name": "query", "dimensions": 1})
    assert (request.prompt_name, request.dimensions) == ("query", 1)


@pytest.mark.parametrize(("route", "body"), RERANKERS.items())
@pytest.mark.parametrize("logits", [{"raw_scores": True}, {"use_activation": False}])
def test_every_rerank_route_gives_logits_and_the_best_few(client, route, body, logits):
    reply = client.post(route, json=body | logits | {"top_n": 1}).json()
    [best] = reply if route == "/rerank" else reply["results"]
    assert best.get("score", best.get("relevance_score")) == 3


@pytest.mark.parametrize(("route", "body"), ENCODERS + ROUTERS)
@pytest.mark.parametrize(
    "options", [{"add_special_tokens": False}, {"embed_dtype": "float16"}, {"instruction": "Find it."}]
)
def test_every_encoder_route_refuses_what_it_cannot_do(client, route, body, options):
    response = client.post(route, json=body | options)
    assert (response.status_code, f"'{next(iter(options))}'" in response.text) == (400, True)


@pytest.mark.parametrize(("route", "body"), ROUTERS)
def test_a_router_refuses_to_cut_otherwise_than_it_can(client, route, body):
    response = client.post(route, json=body | {"truncate": True, "truncation_direction": "Left"})
    assert (response.status_code, "keeps both ends" in response.text) == (400, True)
