import anthropic
import pytest

from app.errors import ModelFault
from app.messages import ChatPrompt, Delta, Tool, ToolCallDelta, ToolChoice
from tests.http.conftest import SQL
from tests.http.scripts import CALLING, CITIES, QUESTION, STRUCTURED, Weather, second_turn

ASK = QUESTION | {"max_tokens": 9}
TOOL = {"name": "Weather", "input_schema": Weather.model_json_schema()}

both_ways = pytest.mark.parametrize("streamed", [False, True])


def answer(sdk, streamed, **request):
    if not streamed:
        return sdk.messages.parse(**ASK | request)
    with sdk.messages.stream(**ASK | request) as stream:
        return stream.get_final_message()


@both_ways
def test_a_tool_loop_works_with_the_sdks_own_objects(anthropic_sdk, backend, streamed):
    backend.events = CALLING
    message = answer(anthropic_sdk, streamed, tools=[TOOL])
    ids = [block.id for block in message.content[2:]]
    results = [{"type": "tool_result", "tool_use_id": id, "content": "Rain"} for id in ids]
    turns = [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    answer(anthropic_sdk, streamed, messages=QUESTION["messages"] + turns)

    usage = message.usage
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert (message.stop_reason, usage.output_tokens) == ("tool_use", 6)
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (3, 2)
    assert backend.requests[1].prompt.messages == second_turn(ids)


@both_ways
@pytest.mark.parametrize(("display", "thought"), [("summarized", "Hm."), ("omitted", "")])
def test_the_sdk_parses_an_answer_that_follows_reasoning(anthropic_sdk, backend, streamed, display, thought):
    backend.events = STRUCTURED
    thinking = {"type": "adaptive", "display": display}
    message = answer(anthropic_sdk, streamed, output_format=Weather, thinking=thinking)

    assert (message.parsed_output, message.content[0].thinking) == (CITIES[0], thought)
    assert backend.requests[0].constraint.value["required"] == ["city"]


@both_ways
@pytest.mark.parametrize(
    ("last", "reason", "sequence"),
    [
        (Delta("", [1], "stop"), "end_turn", None),
        (Delta("", [1], "length"), "max_tokens", None),
        (Delta("", [1], "stop", stop_string="END"), "stop_sequence", "END"),
    ],
)
def test_even_an_empty_message_has_text_and_says_why_it_ended(
    anthropic_sdk, backend, streamed, last, reason, sequence
):
    backend.events[1:] = [last]
    message = answer(anthropic_sdk, streamed, stop_sequences=["END"])

    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("", reason, sequence)
    assert backend.requests[0].stop == ("END",)


def test_a_call_cut_anywhere_still_has_an_object_as_its_input(anthropic_sdk, backend):
    arguments = r'{"a": 1, "b": [-1.5e3, true, "\u00e9\n"]}'
    for length in range(len(arguments)):
        backend.events[1:] = [Delta("", [1], "length", calls=(ToolCallDelta(0, arguments[:length], "f"),))]
        [call] = anthropic_sdk.messages.create(**ASK).content
        assert call.input.keys() <= {"a", "b"}
    assert call.input == {"a": 1, "b": [-1500, True, "é\n"]}


@both_ways
def test_text_between_two_calls_splits_neither_and_comes_last(anthropic_sdk, backend, streamed):
    backend.events[1:] = [
        Delta("", [1], calls=(ToolCallDelta(0, '{"a"', "f"),)),
        Delta("and", [2], "tool_calls", calls=(ToolCallDelta(0, ": 1}"), ToolCallDelta(1, "{}", "g"))),
    ]
    first, second, text = answer(anthropic_sdk, streamed).content
    assert (first.input, text.text, second.name) == ({"a": 1}, "and", "g")


def test_a_conversation_is_translated_and_counted_alike_through_a_router(anthropic_sdk, backend):
    cached = {"cache_control": {"type": "ephemeral"}}
    failed = {
        "type": "tool_result",
        "tool_use_id": "1",
        "is_error": True,
        "content": [{"type": "text", "text": "no"}],
    }
    conversation = {
        "model": "auto",
        "system": [{"type": "text", "text": "Be brief.", **cached}],
        "tools": [TOOL | cached],
        "messages": [
            {"role": "user", "content": [failed, {"type": "text", "text": "one"}]},
            {"role": "user", "content": "two"},
            {"role": "assistant", "content": "Once"},
        ],
    }
    message = anthropic_sdk.messages.create(**conversation, max_tokens=9, metadata={"user_id": "me"})
    count = anthropic_sdk.messages.count_tokens(**conversation)

    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "tool", "content": "Error: no", "tool_call_id": "1"},
        {"role": "user", "content": "one\ntwo"},
        {"role": "assistant", "content": "Once"},
    ]
    tools = (Tool("Weather", None, TOOL["input_schema"]),)
    chat = ChatPrompt(messages, {"enable_thinking": False}, False, tools, continue_final_message=True)
    assert (message.model, backend.requests[1].prompt) == ("sql", chat)
    assert (count.input_tokens, backend.requests[-1]) == (3, (SQL, chat))


@pytest.mark.parametrize(
    ("given", "choice"),
    [
        ({"type": "none"}, ToolChoice("none")),
        ({"type": "any"}, ToolChoice("required")),
        ({"type": "auto", "disable_parallel_tool_use": True}, ToolChoice(parallel=False)),
        ({"type": "tool", "name": "Weather"}, ToolChoice("required", ("Weather",))),
    ],
)
def test_the_choice_of_tool_reaches_the_generator(anthropic_sdk, backend, given, choice):
    anthropic_sdk.messages.create(**ASK, tools=[TOOL], tool_choice=given)
    assert backend.requests[0].tool_choice == choice


@pytest.mark.parametrize(
    ("body", "switch", "budget"),
    [
        ({"thinking": {"type": "disabled"}}, False, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 5}}, True, 5),
        ({"thinking": {"type": "adaptive"}}, True, None),
        ({"output_config": {"effort": "medium"}}, True, 2048),
    ],
)
def test_thinking_is_switched_and_bounded(anthropic_sdk, backend, body, switch, budget):
    anthropic_sdk.messages.create(**ASK, **body)
    [request] = backend.requests
    assert (request.prompt.template_kwargs, request.thinking_budget) == ({"enable_thinking": switch}, budget)


@pytest.mark.parametrize(
    ("body", "kind", "cause"),
    [
        ({"model": "sq1"}, "not_found_error", "chat, sql"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, "authentication_error", "API key"),
        ({"max_tokens": 0}, "invalid_request_error", "'max_tokens'"),
        ({"tool_choice": {"type": "any"}}, "invalid_request_error", "none that the client runs"),
        ({"tool_choice": {"type": "tool", "name": "bash"}}, "invalid_request_error", "names 'bash'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "document"}]}]},
            "invalid_request_error",
            "no audio, video or files",
        ),
    ],
)
def test_errors_have_anthropics_shape(anthropic_sdk, body, kind, cause):
    with pytest.raises(anthropic.APIStatusError, match=cause) as caught:
        anthropic_sdk.messages.create(**ASK | body)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)


def test_a_late_failure_is_an_error_event(anthropic_sdk, backend):
    backend.events[-1] = ModelFault("NaN")
    with pytest.raises(anthropic.APIStatusError, match="NaN") as caught:
        answer(anthropic_sdk, streamed=True)
    assert (caught.value.status_code, caught.value.body["error"]["type"]) == (200, "api_error")
