import asyncio
import json

import pytest
from openai import BadRequestError, NotFoundError
from openresponses_types import ResponseResource

from app.config import ResponseStoreConfig
from app.messages import Delta, ToolCallDelta
from app.registry import responses
from app.registry.responses import ResponseStore, StoredResponse
from tests.http.conftest import create_app, make_gateway
from tests.http.scripts import CALLING, STRUCTURED, second_turn

ASK = {"model": "chat", "input": "Hi"}
WEATHER = {"type": "function", "name": "Weather"}


def results(response):
    return [
        {"type": "function_call_output", "call_id": c.call_id, "output": "Rain"} for c in response.output[2:]
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_previous_response_and_item_references_stand_for_the_conversation(openai_sdk, backend, stream):
    backend.events = CALLING
    first = openai_sdk.responses.create(**ASK, instructions="Only for now.", tools=[WEATHER], stream=stream)
    first = list(first)[-1].response if stream else first
    second = openai_sdk.responses.create(model="chat", input=results(first), previous_response_id=first.id)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    openai_sdk.responses.create(
        model="chat", input=[{"role": "user", "content": "Hi"}, *references, *results(first)]
    )
    openai_sdk.responses.delete(first.id)
    openai_sdk.responses.create(model="chat", input=results(second), previous_response_id=second.id)

    expected = second_turn([call.call_id for call in first.output[2:]])
    assert backend.requests[1].prompt.messages == backend.requests[2].prompt.messages == expected
    assert backend.requests[3].prompt.messages[:4] == expected, "it needs no earlier response"
    assert openai_sdk.responses.retrieve(second.id) == second
    assert second.previous_response_id == first.id
    with pytest.raises(NotFoundError):
        openai_sdk.responses.retrieve(first.id)
    with pytest.raises(BadRequestError, match="There is no item"):
        openai_sdk.responses.create(model="chat", input=references)


def test_store_false_and_the_config_key_turn_it_off(connect):
    unstored = (client := connect()).post("/v1/responses", json=ASK | {"store": False}).json()
    assert (unstored["store"], client.get(f"/v1/responses/{unstored['id']}").status_code) == (False, 404)
    off = (client := connect(response_store=False)).post("/v1/responses", json=ASK | {"store": True})
    assert (off.json()["store"], off.headers["X-Ignored"]) == (False, "store")
    assert client.get(f"/v1/responses/{off.json()['id']}").status_code == 404


def test_a_response_is_private_to_its_key(backend, client):
    client = type(client)(create_app(make_gateway(backend), "user", "admin"))
    user, admin = ({"X-Api-Key": key} for key in ("user", "admin"))
    made = client.post("/v1/responses", json=ASK, headers=user).json()
    url = f"/v1/responses/{made['id']}"

    assert [client.request(method, url, headers=admin).status_code for method in ("GET", "DELETE")] == [
        404
    ] * 2
    for body in ({"previous_response_id": made["id"]}, {"input": [{"id": made["output"][0]["id"]}]}):
        statuses = [
            client.post("/v1/responses", json=ASK | body, headers=key).status_code for key in (admin, user)
        ]
        assert statuses == [400, 200]


def test_the_store_is_bounded_in_size_and_age(monkeypatch):
    async def kept():
        return [
            name for name in "abcd" if await store.get_items("me", [name]) and await store.get("me", name)
        ]

    async def run():
        for name, size in {"a": 4000, "b": 4000, "c": 4000, "d": 20000}.items():
            assert await store.put("me", StoredResponse(name, b"x" * size, b"[]", {name: b"{}"})) == (
                name != "d"
            )
        assert await kept() == ["b", "c"]
        monkeypatch.setattr(responses, "time", type("Clock", (), {"monotonic": lambda: float("inf")}))
        assert await kept() == []

    store = ResponseStore(ResponseStoreConfig(max_mib=12000 / 2**20))
    asyncio.run(run())


@pytest.mark.parametrize("stream", [False, True])
def test_custom_and_namespaced_tools_keep_their_own_shapes(client, backend, stream):
    calls = (ToolCallDelta(0, '{"input": "*** Begin\\n', "patch"), ToolCallDelta(0, 'End"}'))
    backend.events[1:] = [
        Delta("", [1], "tool_calls", calls=(*calls, ToolCallDelta(1, "{}", "mcp__Weather")))
    ]
    tools = [{"type": "custom", "name": "patch"}, {"type": "namespace", "name": "mcp", "tools": [WEATHER]}]
    reply = client.post("/v1/responses", json=ASK | {"tools": tools, "stream": stream})
    events = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: ")]
    response = events[-1]["response"] if stream else reply.json()
    patch, weather = response["output"]
    output = {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Done"}
    client.post("/v1/responses", json=ASK | {"input": [patch, weather, output]}).raise_for_status()

    assert [tool.name for tool in backend.requests[0].prompt.tools] == ["patch", "mcp__Weather"]
    assert (patch["type"], patch["input"]) == ("custom_tool_call", "*** Begin\nEnd")
    assert (weather["type"], weather["namespace"], weather["name"]) == ("function_call", "mcp", "Weather")
    assert [e["delta"] for e in events if e["type"].endswith("input.delta")] == [patch["input"]] * stream
    assert [call["function"] for call in backend.requests[1].prompt.messages[0]["tool_calls"]] == [
        {"name": "patch", "arguments": {"input": patch["input"]}},
        {"name": "mcp__Weather", "arguments": {}},
    ]


@pytest.mark.parametrize(
    ("events", "body"),
    [
        (None, {}),
        (
            None,
            {
                "instructions": "Be brief.",
                "temperature": 0.5,
                "max_output_tokens": 20,
                "metadata": {"a": "b"},
            },
        ),
        (CALLING, {"tools": [WEATHER], "tool_choice": {"type": "function", "name": "Weather"}}),
        (CALLING, {"tools": [WEATHER], "tool_choice": "required", "reasoning": {"effort": "low"}}),
        (STRUCTURED, {"text": {"format": {"type": "json_object"}}}),
        (
            STRUCTURED,
            {"text": {"format": {"type": "json_schema", "name": "n", "schema": {"type": "object"}}}},
        ),
    ],
)
def test_replies_are_valid_open_responses(client, backend, events, body):
    backend.events = events or backend.events
    stream = client.post("/v1/responses", json=ASK | body | {"stream": True}).text
    streamed = [
        json.loads(line[6:]).get("response") for line in stream.splitlines() if line.startswith("data: ")
    ]
    for response in (client.post("/v1/responses", json=ASK | body).json(), *filter(None, streamed)):
        # The specification types this echo as null, where OpenAI and its SDK have the schema.
        if "schema" in response["text"]["format"]:
            response["text"]["format"]["schema"] = None
        ResponseResource.model_validate(response)
