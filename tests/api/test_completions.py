import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import ValidationError

from app.api.routes.openai_bodies import CompletionBody
from app.errors import ModelFault
from app.messages import Chat, GenerateRequest, Sampling, Target, Text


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
        **sampling,
    )
    prompt = Chat([{"role": "developer", "content": "one\ntwo", "name": "dev"}], {"enable_thinking": False})
    assert backend.requests == [
        GenerateRequest(Target("sql", "abc"), prompt, Sampling(**sampling), 9, ("END",), True, stream=False)
    ]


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
    first, second, usage = map(ChatCompletionChunk.model_validate_json, chunks)

    assert (first.choices[0].delta.role, first.choices[0].delta.content) == ("assistant", "Hel")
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


@pytest.mark.parametrize(
    ("given", "prompt"), [("a", Text("a")), (["a"], Text("a")), ([7], [7]), ([[7, 8]], [7, 8])]
)
def test_a_text_completion_takes_one_prompt_in_any_form(client, backend, given, prompt):
    response = client.post("/v1/completions", json={"model": "chat", "prompt": given})

    assert Completion.model_validate(response.json()).choices[0].text == "Hello"
    assert (backend.requests[0].prompt, backend.requests[0].max_tokens) == (prompt, 16)


@pytest.mark.parametrize("prompt", [[], ["a", "b"], [[1], [2]], [-1], 3])
def test_other_prompts_are_refused(client, prompt):
    response = client.post("/v1/completions", json={"model": "chat", "prompt": prompt})
    assert (response.status_code, response.json()["error"]["param"].split(".")[0]) == (400, "prompt")


def test_parameters_that_ask_for_nothing_are_accepted(chat, backend):
    neutral = {"n": 1, "logprobs": False, "tools": [], "response_format": {"type": "text"}, "user": "me"}
    echoed = {"role": "assistant", "content": "Hi", "refusal": None, "tool_calls": None, "annotations": []}

    assert chat(messages=[echoed], temperature=None, top_k=-1, **neutral).status_code == 200
    assert backend.requests[0].sampling == Sampling()


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"logprobs": 0}, "logprobs"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"temprature": 0}, "temprature"),
        ({"temperature": 3}, "temperature"),
        ({"temperature": "0"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"seed": 2**64}, "seed"),
        ({"stop": ["a", ""]}, "stop.1"),
        ({"model": None}, "model"),
        ({"model": "embed"}, "model"),
        ({"model": "judge"}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0.content"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages.0.content.0.text"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(chat, backend, body, param):
    response = chat(**body)
    error = response.json()["error"]

    assert (response.status_code, error["code"], error["param"]) == (400, "invalid_request", param)
    assert backend.requests == []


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
    ],
)
def test_input_past_a_limit_is_refused(chat, body, param):
    response = chat(**body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_list_of_faults_is_not_read_to_its_end():
    with pytest.raises(ValidationError) as caught:
        CompletionBody(model="chat", prompt=[-1] * 1000)
    assert caught.value.error_count() < 10
