import pytest

from app.messages import Delta, Logprob, TextPrompt

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the SDK calls this route


def complete(client, **body):
    return client.post("/v1/completions", json={"model": "chat", "prompt": "a"} | body)


@pytest.mark.parametrize(
    ("given", "prompt"),
    [
        ("a", TextPrompt("a")),
        (["a"], TextPrompt("a")),
        ([7], [7]),
        ([[7, 8]], [7, 8]),
        (["a", "b"], (TextPrompt("a"), TextPrompt("b"))),
        ([[1], [2]], ([1], [2])),
    ],
)
def test_prompts_are_texts_or_token_ids_alone_or_in_a_batch(client, backend, given, prompt):
    assert complete(client, prompt=given).json()["choices"][0]["text"] == "Hello"
    assert (backend.requests[0].prompt, backend.requests[0].max_tokens) == (prompt, 16)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": []}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": 3}, "prompt"),
        ({"prompt": ["a", [1]]}, "prompt"),
        ({"prompt": ["a"] * 2049}, "prompt"),
        ({"prompt": ["a"] * 683, "n": 3}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"logprobs": True}, "logprobs"),
        ({"suffix": ".", "echo": True}, "suffix"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, body, param):
    response = complete(client, **body)
    assert (response.status_code, response.json()["error"]["param"].split(".")[0]) == (400, param)


@pytest.mark.parametrize(("given", "alternatives"), [(None, None), (False, None), (0, 0), (20, 20)])
def test_a_prompt_can_be_scored_without_generating(client, backend, given, alternatives):
    complete(client, echo=True, max_tokens=0, logprobs=given)
    [request] = backend.requests
    assert (request.echo, request.max_tokens, request.logprobs) == (True, 0, alternatives)


def test_a_batch_has_a_choice_for_each_prompt_and_one_usage(openai_sdk, backend):
    backend.events[1:] = [Delta("B", [1], "stop", choice=1, cached_tokens=1), Delta("A", [2, 3], "length")]
    reply = openai_sdk.completions.create(model="chat", prompt=["a", "b"])

    assert [(choice.index, choice.text) for choice in reply.choices] == [(0, "A"), (1, "B")]
    assert (reply.usage.total_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (8, 3)


def test_logprobs_are_columns_whose_offsets_count_characters_across_chunks(openai_sdk, client, backend):
    backend.events[1:] = [
        Delta("é!", [], logprobs=(Logprob("é".encode(), None), Logprob(b"!", -3, (Logprob(b"?", -1),)))),
        Delta("", [1], logprobs=(Logprob(b"\xe4\xb8", -2),)),
        Delta("中.", [2, 3], "length", logprobs=(Logprob(b"\xad", 0), Logprob(b".", -1))),
    ]
    request = {"model": "chat", "prompt": "é!", "echo": True, "logprobs": 1}
    columns = complete(client, **request).json()["choices"][0]["logprobs"]
    # The SDK's types have no room for the nulls that OpenAI itself sends here.
    lenient = openai_sdk.copy(_extra_kwargs={"_strict_response_validation": False})
    chunks = [chunk.choices[0].logprobs for chunk in lenient.completions.create(**request, stream=True)]

    assert columns == {
        "tokens": ["é", "!", r"bytes:\xe4\xb8", r"bytes:\xad", "."],
        "token_logprobs": [None, -3, -2, 0, -1],
        "top_logprobs": [None, {"?": -1, "!": -3}, {r"bytes:\xe4\xb8": -2}, {r"bytes:\xad": 0}, {".": -1}],
        "text_offset": [0, 1, 2, 2, 3],
    }
    assert {name: [cell for chunk in chunks for cell in getattr(chunk, name)] for name in columns} == columns
