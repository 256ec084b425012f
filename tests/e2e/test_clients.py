"""The clients that people use, against a model that really thinks and calls tools."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import openai
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from tests.clients.node import run_node
from tests.e2e.lessons import ANSWER, CITIES, QUESTION, SCHEMA, THOUGHT, WEATHER
from tests.fuzzing import fuzz

FUNCTION = {"name": WEATHER.name, "description": WEATHER.description, "parameters": SCHEMA}
ASKED = {"model": "taught", "temperature": 0}
CALLED = [{"city": city} for city in CITIES]


class Verdict(BaseModel):
    sky: Literal["snow", "sun"]
    windy: bool


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0) as client:
        yield client


def test_openai_chat_calls_tools_and_uses_their_results(server):
    request = ASKED | {"tools": [{"type": "function", "function": FUNCTION | {"strict": True}}]}
    [whole] = server.openai.chat.completions.create(messages=[QUESTION], **request).choices
    with server.openai.chat.completions.stream(messages=[QUESTION], **request) as stream:
        [streamed] = stream.get_final_completion().choices

    for choice in (whole, streamed):
        message = choice.message
        assert (choice.finish_reason, message.reasoning_content) == ("tool_calls", THOUGHT)
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == CALLED
        assert not message.content
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": sky}
            for call, sky in zip(message.tool_calls, CITIES.values(), strict=True)
        ]
        reply = server.openai.chat.completions.create(messages=[QUESTION, message, *results], **request)
        assert reply.choices[0].message.content == ANSWER

    one = server.openai.chat.completions.create(messages=[QUESTION], parallel_tool_calls=False, **request)
    assert len(one.choices[0].message.tool_calls) == 1


def test_responses_calls_tools_and_uses_their_results(server):
    request = ASKED | {"tools": [{"type": "function", "strict": True, **FUNCTION}]}
    with server.openai.responses.stream(input=[QUESTION], **request) as stream:
        thought, *calls = stream.get_final_response().output
    assert thought.content[0].text == THOUGHT
    assert [json.loads(call.arguments) for call in calls] == CALLED

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": sky}
        for call, sky in zip(calls, CITIES.values(), strict=True)
    ]
    reply = server.openai.responses.create(input=[QUESTION, thought, *calls, *results], **request)
    assert reply.output_text == ANSWER


def test_anthropic_calls_tools_and_uses_their_results(claude):
    tools = [{"name": WEATHER.name, "description": WEATHER.description, "input_schema": SCHEMA}]
    request = {"model": "taught", "tools": tools, "max_tokens": 2000, "extra_body": {"temperature": 0}}
    request["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    with claude.messages.stream(messages=[QUESTION], **request) as stream:
        message = stream.get_final_message()
    thought, *calls = message.content
    assert (thought.thinking, [call.input for call in calls]) == (THOUGHT, CALLED)
    assert message.stop_reason == "tool_use"
    counted = claude.messages.count_tokens(model="taught", tools=tools, messages=[QUESTION])
    assert counted.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens

    results = [
        {"type": "tool_result", "tool_use_id": c.id, "content": CITIES[c.input["city"]]} for c in calls
    ]
    turns = [
        QUESTION,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    reply = claude.messages.create(messages=turns, **request)
    assert (reply.content[0].text, reply.stop_reason) == (ANSWER, "end_turn")


def test_a_langchain_agent_finishes_its_tool_loop(server):
    asked = []

    def weather(city: str) -> str:
        """The weather in a city."""
        asked.append(city)
        return CITIES[city]

    model = ChatOpenAI(base_url=f"{server.url}/v1", api_key="secret", max_retries=0, **ASKED)
    messages = create_agent(model, [weather]).invoke({"messages": [QUESTION]})["messages"]
    assert (sorted(asked), messages[-1].content) == (sorted(CITIES), ANSWER)


def test_reasoning_ends_at_its_budget(server):
    reply = server.openai.chat.completions.create(
        messages=[QUESTION],
        tools=[{"type": "function", "function": FUNCTION}],
        max_tokens=20,
        extra_body={"thinking_token_budget": 1},
        **ASKED,
    )
    thought = reply.choices[0].message.reasoning_content
    assert THOUGHT.startswith(thought)
    assert thought != THOUGHT


def test_random_models_give_valid_objects_in_a_mixed_batch(server):
    def parse(model):
        return server.openai.chat.completions.parse(
            model=model, messages=[QUESTION], response_format=Verdict, temperature=2, n=3, seed=1
        )

    with ThreadPoolExecutor() as pool:
        choices = [choice for reply in pool.map(parse, ["tiny", "a", "b"]) for choice in reply.choices]
    assert [type(choice.message.parsed) for choice in choices] == [Verdict] * 9
    assert server.openai.responses.parse(model="a", input="Hi", text_format=Verdict).output_parsed


def test_an_unsupported_strict_schema_is_refused_before_the_stream(server):
    schema = {"name": "set", "schema": {"type": "array", "uniqueItems": True}, "strict": True}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        server.openai.chat.completions.create(
            messages=[QUESTION],
            response_format={"type": "json_schema", "json_schema": schema},
            stream=True,
            **ASKED,
        )


def test_echo_scores_batched_prompts_as_generation_scored_them(server):
    request = {"model": "a", "temperature": 0, "logprobs": 1, "echo": True}
    [made] = server.openai.completions.create(
        prompt=[50, 60], max_tokens=1, logit_bias={"70": 100}, **request
    ).choices
    scored = server.openai.completions.create(prompt=[[80], [50, 60, 70]], max_tokens=0, **request).choices

    assert [choice.logprobs.token_logprobs[0] for choice in scored] == [None, None]
    assert scored[1].text == made.text
    assert scored[1].logprobs.token_logprobs[1:] == pytest.approx(made.logprobs.token_logprobs[1:], abs=1e-3)


def test_schemathesis_finds_no_server_error(server):
    models = {"generator": ["taught", "a"], "embedder": ["embed"], "router": ["embed"]}
    statuses = fuzz(server.url, dict(server.http.headers), models, examples=12)
    assert statuses["/v1/chat/completions"][200] >= 4


def test_a_stored_response_is_continued_and_deleted(server):
    request = ASKED | {"tools": [{"type": "function", **FUNCTION}]}
    first = server.openai.responses.create(input=[QUESTION], **request)
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": sky}
        for call, sky in zip(first.output[1:], CITIES.values(), strict=True)
    ]
    second = server.openai.responses.create(input=results, previous_response_id=first.id, **request)
    assert second.output_text == ANSWER

    assert server.openai.responses.retrieve(first.id).output == first.output
    server.openai.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        server.openai.responses.retrieve(first.id)


@pytest.mark.slow
def test_vercels_sdk_holds_a_conversation_of_two_turns(server):
    connection = f"{server.url}/v1", "secret", "taught"
    outcome = run_node("vercel.mjs", *connection, json.dumps(SCHEMA), QUESTION["content"], "Why?")
    assert (outcome["cities"], outcome["first"]) == (list(CITIES), ANSWER)
    assert "item_reference" in outcome["sent"]
    assert outcome["second"]
