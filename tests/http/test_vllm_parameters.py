"""vLLM's parameters and the legacy `functions`, on the wire. tests/text has their effects."""

import json

from app.messages import Delta, Logprob, ToolCallDelta, ToolChoice
from tests.http.scripts import QUESTION

PARAMETERS = {
    "min_tokens": 2,
    "stop_token_ids": (7,),
    "skip_special_tokens": False,
    "include_stop_str_in_output": True,
    "truncate_prompt_tokens": 50,
    "prompt_logprobs": 1,
    "return_token_ids": True,
    "priority": -3,
    "bad_words": ("no",),
    "allowed_token_ids": (1, 2),
}


def test_each_parameter_reaches_the_generator(chat, client, backend):
    chat(**PARAMETERS)
    client.post("/v1/completions", json={"model": "chat", "prompt": "a"} | PARAMETERS)
    assert [{name: getattr(request, name) for name in PARAMETERS} for request in backend.requests] == [
        PARAMETERS
    ] * 2


def test_the_prompts_fields_are_on_a_chat_and_on_each_choice_of_a_completion(chat, client, backend):
    scored = Logprob(b"a", None, token_id=8), Logprob(b"b", -2.0, (Logprob(b"c", -1.0, (), 3, 1),), 9, 2)
    backend.events.insert(1, Delta("", [], prompt_token_ids=(8, 9), prompt_logprobs=scored))
    whole = chat(**PARAMETERS).json()
    [choice] = client.post("/v1/completions", json={"model": "chat", "prompt": "a"} | PARAMETERS).json()[
        "choices"
    ]

    second = {
        "9": {"logprob": -2, "rank": 2, "decoded_token": "b"},
        "3": {"logprob": -1, "rank": 1, "decoded_token": "c"},
    }
    for holder in (whole, choice):
        assert (holder["prompt_token_ids"], holder["prompt_logprobs"]) == ([8, 9], [None, second])
    assert whole["choices"][0]["token_ids"] == choice["token_ids"] == [1, 2, 3, 4]


def test_continuous_usage_is_on_every_chunk(chat):
    options = {"include_usage": True, "continuous_usage_stats": True}
    lines = chat(stream=True, stream_options=options, return_token_ids=True).text.splitlines()
    chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [0, 1, 2, 4, 4]


def test_a_loop_of_legacy_functions(openai_sdk, backend):
    backend.events[1:] = [Delta("", [1], "tool_calls", calls=(ToolCallDelta(0, '{"a": 1}', "f"),))]
    request = QUESTION | {"functions": [{"name": "f"}], "function_call": {"name": "f"}}
    [choice] = openai_sdk.chat.completions.create(**request).choices
    *_, last = openai_sdk.chat.completions.create(**request, stream=True)
    result = {"role": "function", "name": "f", "content": "Done"}
    openai_sdk.chat.completions.create(model="chat", messages=[choice.message, result])

    assert choice.finish_reason == last.choices[0].finish_reason == "function_call"
    assert (
        choice.message.function_call.arguments == last.choices[0].delta.function_call.arguments == '{"a": 1}'
    )
    assert backend.requests[0].tool_choice == ToolChoice("required", ("f",), parallel=False)
    call, answer = backend.requests[2].prompt.messages
    assert (answer["role"], answer["tool_call_id"]) == ("tool", call["tool_calls"][0]["id"])


def test_logprobs_can_name_tokens_by_their_ids(chat, client, backend):
    same_text = Logprob(b"a", -1.0, token_id=3), Logprob(b"a", -2.0, token_id=9)
    backend.events[1:] = [Delta("a", [9], "stop", logprobs=(Logprob(b"a", -2.0, same_text, 9),))]
    body = {"model": "chat", "prompt": "a", "logprobs": 100, "return_tokens_as_token_ids": True}
    text = client.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]
    assert (text["tokens"], text["top_logprobs"]) == (["token_id:9"], [{"token_id:3": -1, "token_id:9": -2}])

    reply = chat(logprobs=True, top_logprobs=100, return_tokens_as_token_ids=True)
    [entry] = reply.json()["choices"][0]["logprobs"]["content"]
    names = [each["token"] for each in (entry, *entry["top_logprobs"])]
    assert names == ["token_id:9", "token_id:3", "token_id:9"]


def test_only_the_config_chooses_a_tokenizer_for_a_request_without_a_model(connect, backend):
    refused = connect().post("/tokenize", json={"prompt": "a"})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "model")
    assert connect(default_tokenizer="sql").post("/tokenize", json={"prompt": "a"}).is_success
    assert backend.requests[0][0].model == "sql"
