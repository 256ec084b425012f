"""What the gateway is asked for each message, and what the client gets back."""

import json
from dataclasses import replace

import pytest

from app.grpc.backend_pb2 import EMBEDDING_LAYOUT_FINAL
from app.messages import Delta, Logprob, SamplingParams, Started, TextPrompt, TokenCounts, ToolChoice
from tests.grpc.client import HI, fails, tool_calls
from tests.http.scripts import CALLING, CITIES, Weather, second_turn

FUNCTION = {"name": "Weather", "description": "", "strict": False, "parameters": Weather.model_json_schema()}
TOOLS = [{"type": "function", "function": FUNCTION}]
# What LocalAI fills in for a model whose config sets nothing.
LOCALAI_DEFAULTS = {"Temperature": 0.9, "TopP": 0.95, "TopK": 40, "Seed": 77, "Threads": 8, "MMap": True} | {
    "MirostatETA": 0.1,
    "MirostatTAU": 5,
    "TailFreeSamplingZ": 1,
    "TypicalP": 1,
    "PromptCacheAll": True,
    "F16KV": True,
}


@pytest.fixture
def asked(client, chat):
    """Makes a call, and returns the request that reached the model."""

    def asked(**fields):
        chat.Predict(**fields)
        return client.backend.requests[-1]

    return asked


def test_a_chat_is_the_same_request_as_over_http(client, asked):
    over_grpc = asked(
        Messages=HI,
        Tools=json.dumps(TOOLS),
        ToolChoice='"required"',
        Temperature=0.7,
        TopP=0.9,
        TopK=5,
        MinP=0.05,
        Penalty=1.1,
        FrequencyPenalty=0.2,
        PresencePenalty=-0.3,
        Seed=3,
        Tokens=9,
        StopPrompts=["x"],
        IgnoreEOS=True,
        LogitBias='{"5": -100}',
        Grammar='root ::= "a"',
        Logprobs=1,
        TopLogprobs=2,
        Metadata={"reasoning_effort": "low", "enable_thinking": "false", "user": "bookkeeping"},
    )
    body = {"model": "chat", "messages": HI, "tools": TOOLS, "tool_choice": "required", "temperature": 0.7}
    body |= {"top_p": 0.9, "top_k": 5, "min_p": 0.05, "repetition_penalty": 1.1, "frequency_penalty": 0.2}
    body |= {"presence_penalty": -0.3, "seed": 3, "max_tokens": 9, "stop": "x", "ignore_eos": True}
    body |= {"logit_bias": {"5": -100}, "guided_grammar": 'root ::= "a"', "logprobs": True, "top_logprobs": 2}
    body |= {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}
    client.http.post("/v1/chat/completions", json=body).raise_for_status()
    assert client.backend.requests[-1] is not over_grpc
    assert client.backend.requests[-1] == over_grpc


@pytest.mark.parametrize("fields", [{}, {"Tokens": -1, "Seed": -1}])
def test_zero_is_greedy_for_the_temperature_and_unset_for_the_rest(asked, fields):
    request = asked(Prompt="Hi", **fields)
    assert (request.prompt, request.max_tokens, request.steering) == (TextPrompt("Hi"), None, None)
    assert request.sampling == SamplingParams(temperature=0)
    assert request.unset == vars(request.sampling).keys() - {"temperature"}


def test_localais_defaults_pass_a_strict_server(connect):
    chat = connect(strict_requests=True).using(model="chat")
    assert chat.LoadModel(Model="chat", Threads=8, ContextSize=4096).success
    assert chat.Predict(Messages=HI, UseTokenizerTemplate=True, **LOCALAI_DEFAULTS).message == b"Hello"
    with fails("INVALID_ARGUMENT", "'RopeFreqScale' would be ignored"):
        chat.Predict(Prompt="Hi", RopeFreqScale=2)


@pytest.mark.parametrize("fields", [{"Mirostat": 2}, {"TypicalP": 0.5}, {"Repeat": 64, "Penalty": 1.1}])
def test_a_way_of_sampling_that_we_lack_is_refused(chat, fields):
    with fails("INVALID_ARGUMENT", f"does not support '{next(iter(fields))}'"):
        chat.Predict(Prompt="Hi", **fields)


def test_the_flag_chooses_between_a_prompt_and_messages(asked, chat):
    assert asked(Prompt="Raw", Messages=HI, UseTokenizerTemplate=True).prompt.messages == HI
    assert asked(Prompt="Raw", UseTokenizerTemplate=True).prompt == TextPrompt("Raw")
    assert "x-ignored" not in chat.headers
    assert asked(Prompt="Raw", Messages=HI, Tools="[]", RopeFreqScale=2).prompt == TextPrompt("Raw")
    assert chat.headers["x-ignored"] == "RopeFreqScale, Messages, Tools"


@pytest.mark.parametrize(
    ("text", "choice"),
    [
        ("", ToolChoice()),
        ("null", ToolChoice()),
        ("none", ToolChoice("none")),
        (
            '{"type": "function", "function": {"name": "Weather"}}',
            ToolChoice("required", ("Weather",), False),
        ),
    ],
)
def test_the_forms_of_tool_choice(asked, text, choice):
    assert asked(Messages=HI, Tools=json.dumps(TOOLS), ToolChoice=text).tool_choice == choice


def test_metadata_gives_steering_and_template_variables(client, chat, asked):
    client.backend.events[0] = Started("abc", 5, 2, steering="terse=1.5", ignored=("uniqueItems",))
    own = {"steering": '{"terse": 1.5, "kind": -1}', "reasoning_effort": "high"}
    request = asked(Messages=HI, Metadata=own | {"chat_template_kwargs": json.dumps(own | {"tone": "dry"})})
    assert request.steering == {"terse": 1.5, "kind": -1}
    assert request.prompt.template_kwargs == {"enable_thinking": True, "tone": "dry"}
    assert chat.headers.items() >= {"x-steering": "terse=1.5", "x-ignored": "uniqueItems"}.items()
    assert asked(Prompt="Hi", Metadata={"steering": "{}"}).steering == {}


@pytest.mark.parametrize("stream", [False, True])
def test_replies_have_reasoning_text_calls_and_counts_and_can_be_sent_back(client, chat, asked, stream):
    client.backend.events = CALLING
    replies = chat.PredictStream(Messages=HI) if stream else [chat.Predict(Messages=HI)]
    deltas, calls = [delta for reply in replies for delta in reply.chat_deltas], tool_calls(replies)

    assert b"".join(reply.message for reply in replies) == b"Let me look."
    assert "".join(delta.content for delta in deltas) == "Let me look."
    assert "".join(delta.reasoning_content for delta in deltas) == "Two cities."
    assert [Weather.model_validate_json(call["arguments"]) for call in calls] == CITIES
    assert [reply.tokens for reply in replies] == ([1, 3, 4, 5, 6] if stream else [6])
    assert {reply.prompt_tokens for reply in replies} == {5}
    assert (chat.headers["x-model-fingerprint"], chat.trailers) == ("abc", {"x-finish-reason": "tool_calls"})

    ids = [call.pop("id") for call in calls]
    as_go = [
        {"index": 0, "id": id, "type": "", "function": call} for id, call in zip(ids, calls, strict=True)
    ]
    said = {"content": "Let me look.", "reasoning_content": "Two cities.", "tool_calls": json.dumps(as_go)}
    results = [{"role": "tool", "content": "Rain", "tool_call_id": id} for id in ids]
    assert len(set(ids)) == 2
    assert asked(Messages=[*HI, {"role": "assistant", **said}, *results]).prompt.messages == second_turn(ids)


def test_the_last_reply_has_a_remote_models_counts(client, chat):
    last = Delta("", [], "stop", totals=TokenCounts(11, 0, 7, 0))
    client.backend.events = [Started("", 0, 0), Delta("Hi", []), last]
    reply = chat.PredictStream(Prompt="Hi")[-1]
    assert (reply.prompt_tokens, reply.tokens, list(reply.chat_deltas)) == (11, 7, [])


def test_logprobs_are_openais(client, chat):
    client.backend.events[1] = replace(client.backend.events[1], logprobs=[Logprob(b"Hel", -0.5)])
    [entry] = json.loads(chat.Predict(Prompt="Hi", Logprobs=1).logprobs)["content"]
    assert entry == {"token": "Hel", "bytes": list(b"Hel"), "logprob": -0.5, "top_logprobs": []}
    assert client.backend.requests[-1].logprobs == 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"Messages": []}, "Give either 'Prompt' or 'Messages'"),
        ({"Audios": ["aGk="]}, "has 'Audios', but models here take text"),
        ({"Messages": [], "Prompt": "Hi", "Images": ["aGk="]}, "images as parts of a chat"),
        ({"Temperature": 3}, "'Temperature': Input should be less than or equal to 2"),
        ({"TopP": float("nan")}, "'TopP': Input should be a finite number"),
        ({"Penalty": -1}, "'Penalty'"),
        ({"TopLogprobs": 257}, "'TopLogprobs'"),
        ({"StopPrompts": ["x"] * 65}, "'StopPrompts'"),
        ({"LogitBias": '{"a": 1}'}, "'LogitBias.a'"),
        ({"Messages": [{"role": "robot"}]}, "'Messages.0.role': Input should be one of"),
        ({"Messages": [{"role": "tool"}]}, "'Messages.0.tool_call_id': Field required"),
        ({"Messages": [{"role": "assistant", "tool_calls": "["}]}, "'Messages.0.tool_calls' must hold JSON"),
        ({"Messages": HI * 4097}, "over 4,096"),
        ({"Tools": "{}"}, "'Tools': Input should be a valid list"),
        ({"Tools": "[" * 5000}, "'Tools' must hold JSON"),
        ({"Tools": json.dumps(TOOLS * 2)}, "2 tools named 'Weather'"),
        ({"ToolChoice": "required"}, "'ToolChoice' requires a call, but 'Tools' has none"),
        ({"Metadata": {"enable_thinking": "maybe"}}, "must be true or false, not 'maybe'"),
        ({"Metadata": {"reasoning_effort": "huge"}}, "'reasoning_effort'"),
        ({"Metadata": {"chat_template_kwargs": "[1]"}}, "'chat_template_kwargs'"),
        ({"Metadata": {"steering": "terse"}}, "'steering' must hold JSON"),
        ({"Metadata": {"steering": '{"terse": "1"}'}}, "'steering.terse': Input should be a valid number"),
    ],
)
def test_bad_input_is_named(client, chat, fields, cause):
    with fails("INVALID_ARGUMENT", cause):
        chat.Predict(**{"Messages": HI} | fields)
    assert client.backend.requests == []


def test_tokenizing_gives_the_ids_of_predicts_prompt(client, chat, asked):
    for fields in ({"Prompt": "Hi"}, {"Messages": HI, "Tools": json.dumps(TOOLS)}):
        reply = chat.TokenizeString(**fields)
        assert (reply.length, reply.tokens) == (3, [1, 2, 3])
        assert client.backend.requests[-1][1] == asked(**fields).prompt


def test_embedding_takes_a_text_or_ids(client):
    embed = client.using(model="embed")
    for fields in ({"Embeddings": "Hi"}, {"Prompt": "Hi"}, {"EmbeddingTokens": [4, 0]}):
        reply = embed.Embedding(**fields)
        assert reply.embeddings == pytest.approx([0.6, 0.8])
    assert (reply.tokens, reply.dim, reply.prompt_tokens, reply.layout) == (1, 2, 7, EMBEDDING_LAYOUT_FINAL)
    assert [request.inputs for request in client.backend.requests] == [["Hi"], ["Hi"], [[4, 0]]]
    with fails("INVALID_ARGUMENT", "none is negative"):
        embed.Embedding(EmbeddingTokens=[-1])
    with fails("INVALID_ARGUMENT", "of kind 'generator'"):
        client.using(model="chat").Embedding(Embeddings="Hi")


def test_reranking_puts_the_best_first(client):
    rank, documents = client.using(model="rank"), ["bb", "a", "ccc"]
    reply = rank.Rerank(query="q", documents=documents, top_n=2)
    ranked = [(each.index, each.text, each.relevance_score) for each in reply.results]
    assert (ranked, reply.usage.total_tokens) == ([(2, "ccc", 3), (0, "bb", 2)], 7)
    assert len(rank.Rerank(query="q", documents=documents).results) == 3
    for fields, name in [({}, "'documents'"), ({"documents": documents, "top_n": -1}, "'top_n'")]:
        with fails("INVALID_ARGUMENT", name):
            rank.Rerank(query="q", **fields)


def test_images_go_before_the_users_last_message(asked):
    prompt = asked(Messages=HI, Images=["/9j/aGk=", "data:image/png;base64,aGk="]).prompt
    urls = [image.url for image in prompt.shown_images()]
    assert urls == ["data:image/jpeg;base64,/9j/aGk=", "data:image/png;base64,aGk="]
    assert prompt.messages[-1]["content"] == "".join(prompt.images) + HI[-1]["content"]
