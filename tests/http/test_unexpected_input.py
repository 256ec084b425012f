"""The rule for input that we did not expect, on every protocol."""

import pytest

from app.messages import Started

HI = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}]}
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
BASE = {
    CHAT: HI,
    RESPONSES: {"model": "chat", "input": "Hi"},
    MESSAGES: HI | {"max_tokens": 9},
    "/v1/completions": {"model": "chat", "prompt": "Hi"},
    "/v1/embeddings": {"input": "Hi"},
    "/v2/rerank": {"query": "q", "documents": ["a"]},
}
THANKS = {"role": "user", "content": "Thanks"}
SEARCHED = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]}
HINTS = [
    (CHAT, {"verbosity": "low"}, "verbosity"),
    (CHAT, {"top_a": 0.5, "provider": {"sort": "price"}}, "top_a, provider"),
    (CHAT, {"messages": [THANKS | {"sender": "planner"}] * 2}, "sender"),
    (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools.custom"),
    (CHAT, {"é\r\nX-Evil: 1": 1}, "%C3%A9%0D%0AX-Evil:%201"),
    (
        RESPONSES,
        {"text": {"verbosity": "low"}, "tools": [{"type": "web_search"}]},
        "verbosity, tools.web_search",
    ),
    (RESPONSES, {"input": [{"type": "web_search_call", "id": "1"}, THANKS]}, "web_search_call"),
    (RESPONSES, {"input": [{"type": "reasoning", "encrypted_content": "x"}, THANKS]}, "encrypted_content"),
    (RESPONSES, {"include": ["web_search_call.results"]}, "include"),
    (
        MESSAGES,
        {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        "tools.web_search_20250305",
    ),
    (
        MESSAGES,
        {"context_management": {"edits": [{"type": "clear_tool_uses"}]}},
        "context_management.clear_tool_uses",
    ),
    (MESSAGES, {"messages": [THANKS, SEARCHED, THANKS]}, "redacted_thinking"),
    ("/v1/embeddings", {"late_chunking": True}, "late_chunking"),
    ("/v2/rerank", {"priority": 1}, "priority"),
]


def post(client, route, body):
    return client.post(route, json=BASE[route] | body)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"store": True, "metadata": {"a": "b"}, "verbosity": "medium", "made_up": None, "stop": [""]}),
        (CHAT, {"top_p": 0, "best_of": 1, "length_penalty": 1.0}),
        (RESPONSES, {"client_metadata": {"a": "b"}, "include": ["reasoning.encrypted_content"]}),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_thinking", "keep": "all"}]}}),
        (MESSAGES, {"thinking": {"type": "adaptive", "display": "updates"}}),
    ],
)
def test_what_cannot_change_the_answer_is_accepted_silently(connect, strict, route, body):
    response = post(connect(strict_requests=strict), route, body)
    assert (response.status_code, response.headers.get("X-Ignored")) == (200, None), response.text


@pytest.mark.parametrize(("route", "body", "names"), HINTS)
def test_a_hint_is_named_in_a_header_or_refused_by_a_strict_server(connect, route, body, names):
    response = post(connect(), route, body)
    assert (response.status_code, response.headers["X-Ignored"]) == (200, names), response.text
    refused = post(connect(strict_requests=True), route, body)
    assert (refused.status_code, "strict_requests" in refused.text) == (400, True)


@pytest.mark.parametrize("stream", [False, True])
def test_schema_keywords_that_the_engine_passes_over_follow_the_same_rule(connect, backend, stream):
    backend.events[0] = Started("abc", 5, 2, ignored=("tools.f.uniqueItems",))
    assert post(connect(), CHAT, {"stream": stream}).headers["X-Ignored"] == "tools.f.uniqueItems"
    assert post(connect(strict_requests=True), CHAT, {"stream": stream}).status_code == 400


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (CHAT, {"temprature": 0}, "did you mean 'temperature'"),
        (CHAT, {"maxTokens": 5}, "did you mean 'max_tokens'"),
        (MESSAGES, {"stop_sequence": ["a"]}, "did you mean 'stop_sequences'"),
        (CHAT, {"use_beam_search": True}, "does not support 'use_beam_search'"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "use /v1/completions"),
        (CHAT, dict.fromkeys(map(str, range(65)), 1), "over 64 unknown keys"),
        (
            RESPONSES,
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "as a function",
        ),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "that the client runs"),
        ("/v1/completions", {"prompt": ["a"] * 2049}, "at most 2048 items"),
    ],
)
def test_a_demand_or_a_misspelling_is_refused_with_its_real_cause(client, route, body, cause):
    response = post(client, route, body)
    assert (response.status_code, cause in response.text) == (400, True), response.text


@pytest.mark.parametrize(
    ("sent", "given"),
    [
        ('{"city', {}),
        ('{"city": "San Fra', {"city": "San Fra"}),
        ("[1]", {"arguments": "[1]"}),
        ('{"a": NaN}', {"arguments": '{"a": NaN}'}),
        ("weather please", {"arguments": "weather please"}),
    ],
)
def test_an_earlier_call_that_was_cut_short_or_garbled_is_taken_back(client, backend, sent, given):
    call = {"id": "1", "function": {"name": "f", "arguments": sent}}
    post(client, CHAT, {"messages": [{"role": "assistant", "tool_calls": [call]}]})
    post(
        client,
        RESPONSES,
        {"input": [{"type": "function_call", "call_id": "1", "name": "f", "arguments": sent}]},
    )
    for request in backend.requests:
        assert request.prompt.messages[0]["tool_calls"][0]["function"]["arguments"] == given
    assert len(backend.requests) == 2


def test_claude_codes_billing_block_does_not_reach_the_prompt(client, backend):
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1f;", "Be brief.")]
    post(client, MESSAGES, {"system": system})
    assert backend.requests[0].prompt.messages[0] == {"role": "system", "content": "Be brief."}
