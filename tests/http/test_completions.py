import json
import math
from dataclasses import replace

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import ValidationError

from app.errors import ModelFault
from app.messages import ChatPrompt, Delta, GenerateRequest, Logprob, SamplingParams, Tool
from app.protocol.openai.request import CompletionRequest
from tests.http.conftest import SQL
from tests.http.scripts import QUESTION


def events(response):
    return [line.removeprefix("data: ") for line in response.text.split("\n\n") if line]


def test_every_parameter_reaches_the_generator(chat, backend):
    sampling = {"temperature": 0, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": -3}
    sampling |= {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.2}
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    chat(
        {"X-Model-Fingerprint": "abc"},
        model="sql",
        messages=[{"role": "developer", "content": parts, "name": "dev"}],
        chat_template_kwargs={"enable_thinking": False},
        max_completion_tokens=9,
        stop="END",
        ignore_eos=True,
        logit_bias={"7": -100},
        **sampling,
    )
    prompt = ChatPrompt(
        [{"role": "developer", "content": "one\ntwo", "name": "dev"}], {"enable_thinking": False}
    )
    expected = SamplingParams(**sampling, logit_bias={7: -100})
    assert backend.requests == [
        GenerateRequest(replace(SQL, fingerprint="abc"), prompt, expected, 9, ("END",), True, stream=False)
    ]


def test_sampling_that_was_not_sent_is_left_to_the_model(chat, backend):
    chat(temperature=1.0, top_p=None)
    unset = backend.requests[0].unset

    assert {"top_p", "top_k", "repetition_penalty"} <= unset
    assert "temperature" not in unset


def test_a_whole_reply_has_openais_shape(chat):
    response = chat()
    reply = ChatCompletion.model_validate(response.json())

    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Hello", "stop")
    assert (reply.usage.completion_tokens, reply.usage.total_tokens) == (4, 9)
    assert reply.usage.prompt_tokens_details.cached_tokens == 2
    assert reply.system_fingerprint == response.headers["X-Model-Fingerprint"] == "abc"
    assert "X-Route-Label" not in response.headers


def test_a_stream_has_openais_shape(chat):
    *chunks, done = events(chat(stream=True, stream_options={"include_usage": True}))
    opening, first, second, usage = map(ChatCompletionChunk.model_validate_json, chunks)

    assert (opening.choices[0].delta.role, first.choices[0].delta.content) == ("assistant", "Hel")
    assert (second.choices[0].delta.content, second.choices[0].finish_reason) == ("lo", "stop")
    assert (usage.choices, usage.usage.completion_tokens, done) == ([], 4, "[DONE]")


def test_a_failure_before_the_first_token_is_a_status_and_after_it_an_event(chat, backend):
    backend.events[2] = ModelFault("NaN")
    late = chat(stream=True)
    backend.events[1] = ModelFault("NaN")
    early = chat(stream=True)

    assert (late.status_code, early.status_code) == (200, 500)
    assert json.loads(events(late)[-1]) == early.json()
    assert early.json()["error"]["code"] == "model_fault"


def test_parameters_that_ask_for_nothing_are_accepted(chat, backend):
    neutral = {
        "n": 1,
        "logprobs": False,
        "echo": False,
        "tools": [],
        "response_format": {"type": "text"},
        "user": "me",
    }
    echoed = {"role": "assistant", "content": "Hi", "refusal": None, "tool_calls": None, "annotations": []}

    assert chat(messages=[echoed], temperature=None, top_k=-1, **neutral).status_code == 200
    assert backend.requests[0].sampling == SamplingParams()


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"n": 0}, "n"),
        ({"echo": True}, "echo"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"logprobs": 0}, "logprobs"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"logit_bias": {"five": 1}}, "logit_bias.five"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "chat_template_kwargs"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"temprature": 0}, "temprature"),
        ({"temperature": 3}, "temperature"),
        ({"temperature": "0"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"seed": 2**64}, "seed"),
        ({"stop": ["a", "b" * 1025]}, "stop.1"),
        ({"model": None}, "model"),
        ({"model": "embed"}, "model"),
        ({"model": "judge"}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "critic", "content": "4"}]}, "messages.0.role"),
        ({"messages": [{"content": "4"}]}, "messages.0.role"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages.0.tool_call_id"),
        ({"messages": [{"role": "user", "content": 4}]}, "messages.0.content"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages.0.content.0.text"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(chat, backend, body, param):
    response = chat(**body)
    error = response.json()["error"]

    assert (response.status_code, error["code"], error["param"]) == (400, "invalid_request", param)
    assert backend.requests == []


@pytest.mark.parametrize("kind", ["video_url", "input_audio", "file"])
def test_media_are_refused_with_the_reason(chat, kind):
    parts = [{"type": "text", "text": "What is this?"}, {"type": kind, kind: {}}]
    error = chat(messages=[{"role": "user", "content": parts}]).json()["error"]

    assert error["param"] == "messages.0.content.1"
    assert "no audio, video or files" in error["message"]


def test_a_final_message_is_continued_and_tokenized_alike(chat, client, backend):
    body = {"model": "chat", "messages": [{"role": "assistant", "content": "Once"}]}
    body |= {"continue_final_message": True, "tools": [{"type": "function", "function": {"name": "now"}}]}
    chat(**body)
    assert client.post("/tokenize", json=body).json()["count"] == 3

    generated, (_, tokenized) = backend.requests
    assert generated.prompt == tokenized == ChatPrompt(body["messages"], {}, False, (Tool("now"),), True)
    assert chat(**body, add_generation_prompt=True).status_code == 400


@pytest.mark.parametrize(
    ("body", "switch", "budget"),
    [
        ({}, None, None),
        ({"reasoning_effort": "none"}, False, None),
        ({"reasoning_effort": "minimal"}, True, 128),
        ({"reasoning_effort": "high"}, True, 8192),
        ({"reasoning_effort": "xhigh"}, True, None),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, False, 512),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": None}}, True, 512),
        ({"reasoning_effort": "low", "thinking_token_budget": 0}, True, 0),
    ],
)
def test_effort_switches_thinking_and_bounds_it(chat, backend, body, switch, budget):
    chat(**body)
    [request] = backend.requests
    assert (request.prompt.template_kwargs.get("enable_thinking"), request.thinking_budget) == (
        switch,
        budget,
    )


def test_interleaved_choices_are_told_apart_with_their_logprobs(openai_sdk, backend):
    half = Logprob(b"\xe4\xb8", -0.5, (Logprob(b"a", -0.25), Logprob(b"b", -math.inf)))
    backend.events[1:] = [
        Delta("b", [1], choice=1, logprobs=(Logprob(b"b", -1.0),)),
        Delta("", [2], logprobs=(half,)),
        Delta("", [0], "stop", choice=1),
        Delta("中", [3], "length", logprobs=(Logprob(b"\xad", -2.0),)),
    ]
    request = QUESTION | {"n": 2, "logprobs": True, "top_logprobs": 2}
    whole = openai_sdk.chat.completions.create(**request)
    with openai_sdk.chat.completions.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot

    assert (backend.requests[0].n, backend.requests[0].logprobs, whole.usage.completion_tokens) == (2, 2, 4)
    for reply in (whole, streamed):
        said = [(choice.message.content, choice.finish_reason) for choice in reply.choices]
        assert said == [("中", "length"), ("b", "stop")]
        entries = reply.choices[0].logprobs.content
        assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "中"
        assert [(top.token, top.logprob) for top in entries[0].top_logprobs] == [("a", -0.25), ("b", -9999)]


def test_a_misspelt_model_is_not_found_and_the_names_are_listed(chat, client):
    for response in (chat(model="sq1"), client.get("/v1/models/sq1")):
        assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
        assert "chat, sql, embed" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": [{"role": "user", "content": ""}] * 4097}, "messages"),
        ({"messages": [{"role": "user", "content": "", "name": "n" * 257}]}, "messages.0.name"),
        ({"chat_template_kwargs": {"x": [0] * 2**20}}, "chat_template_kwargs"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * 256}] * 200}, "messages"),
        ({"n": 2049}, "n"),
        ({"logprobs": True, "top_logprobs": 257}, "top_logprobs"),
        ({"logit_bias": dict.fromkeys(map(str, range(4097)), 1)}, "logit_bias"),
        ({"tools": [{"function": {"name": f"f{i}"}} for i in range(513)]}, "tools"),
        ({"tools": [{"function": {"name": "f", "description": "d" * 2**22}}]}, "tools"),
        ({"guided_json": {"const": "c" * 2**20}}, "guided_json"),
        ({"guided_json": '{"items":' * 64 + "{}" + "}" * 64}, "guided_json"),
        ({"guided_regex": "a" * (2**16 + 1)}, "guided_regex"),
    ],
)
def test_input_past_a_limit_is_refused(chat, body, param):
    response = chat(**body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_list_of_faults_is_not_read_to_its_end():
    with pytest.raises(ValidationError) as caught:
        CompletionRequest(model="chat", prompt=[-1] * 1000)
    assert caught.value.error_count() < 10
