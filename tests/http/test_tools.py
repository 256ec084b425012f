import pytest
from openai import pydantic_function_tool

from app.messages import Delta, Tool, ToolCallDelta, ToolChoice
from tests.http.scripts import CALLING, CITIES, QUESTION, Weather, second_turn


def function(name, **rest):
    return {"type": "function", "function": {"name": name, **rest}}


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(function, names))}}


def called_with(arguments):
    return [{"role": "assistant", "tool_calls": [{"id": "1"} | function("f", arguments=arguments)]}]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("send_back", [lambda message: message, lambda message: message.model_dump()])
def test_a_tool_loop_works_with_the_sdks_own_objects(openai_sdk, backend, streamed, send_back):
    backend.events = CALLING
    request = QUESTION | {"tools": [pydantic_function_tool(Weather)]}
    if streamed:
        with openai_sdk.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
            reply = stream.get_final_completion()
    else:
        reply = openai_sdk.chat.completions.parse(**request)
    message = reply.choices[0].message
    ids = [call.id for call in message.tool_calls]
    results = [{"role": "tool", "tool_call_id": id, "content": "Rain"} for id in ids]
    openai_sdk.chat.completions.create(
        model="chat", messages=[*QUESTION["messages"], send_back(message), *results]
    )

    assert [call.function.parsed_arguments for call in message.tool_calls] == CITIES
    assert (reply.choices[0].finish_reason, len(set(ids))) == ("tool_calls", 2)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2
    assert backend.requests[1].prompt.messages == second_turn(ids)


def test_a_streamed_call_names_itself_once_and_its_arguments_come_in_pieces(openai_sdk, backend):
    backend.events = CALLING
    chunks = openai_sdk.chat.completions.create(**QUESTION, tools=[function("Weather")], stream=True)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]

    assert [(call.index, bool(call.id), call.function.name, call.function.arguments) for call in calls] == [
        (0, True, "Weather", '{"ci'),
        (0, False, None, 'ty": "Oslo"}'),
        (1, True, "Weather", '{"city": '),
        (1, False, None, '"東京"}'),
    ]


def test_a_reply_of_calls_alone_has_null_content(chat, backend):
    backend.events[1:] = [Delta("", [1], "tool_calls", calls=(ToolCallDelta(0, "{}", "f"),))]
    assert chat(tools=[function("f")]).json()["choices"][0]["message"]["content"] is None


@pytest.mark.parametrize(
    ("body", "choice"),
    [
        ({}, ToolChoice()),
        ({"tool_choice": "none"}, ToolChoice("none")),
        ({"tool_choice": "required", "parallel_tool_calls": False}, ToolChoice("required", parallel=False)),
        ({"tool_choice": function("g")}, ToolChoice("required", ("g",), parallel=False)),
        ({"tool_choice": allowed("auto", "g")}, ToolChoice("auto", ("g",))),
    ],
)
def test_tools_and_the_choice_among_them_reach_the_generator(chat, backend, body, choice):
    schema = Weather.model_json_schema()
    chat(tools=[function("f", description="Does f.", parameters=schema, strict=True), function("g")], **body)

    assert backend.requests[0].prompt.tools == (Tool("f", "Does f.", schema, True), Tool("g"))
    assert backend.requests[0].tool_choice == choice


def test_an_assistants_message_is_taken_in_any_of_its_spellings(chat, backend):
    refusing = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "reasoning": "Hm."}
    chat(messages=[refusing, {"role": "assistant", "refusal": "Never."}, *called_with("")])

    assert backend.requests[0].prompt.messages == [
        {"role": "assistant", "content": "No.", "reasoning_content": "Hm."},
        {"role": "assistant", "content": "Never."},
        called_with({})[0] | {"content": ""},
    ]


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"tools": [function("f"), function("f")]}, "tools", "2 tools named 'f'"),
        ({"tools": [function("a b")]}, "tools.0.function.name", "pattern"),
        ({"tools": [{"type": "function"}]}, "tools.0.function", "required"),
        ({"tool_choice": {"type": "custom", "custom": {}}}, "tool_choice", "forces 'custom'"),
        ({"tool_choice": "required"}, "tool_choice", "none that the client runs"),
        ({"tool_choice": "any"}, "tool_choice", "'auto', 'none' or 'required'"),
        ({"tools": [function("f")], "tool_choice": function("g")}, "tool_choice", "names 'g'"),
        ({"tools": [function("f")], "tool_choice": allowed("auto", "f", "g")}, "tool_choice", "names 'g'"),
        ({"functions": [{"name": "f"}], "function_call": {"name": "g"}}, "tool_choice", "names 'g'"),
        ({"messages": called_with([1])}, "messages.0.tool_calls.0.function.arguments", "dictionary"),
    ],
)
def test_faulty_tools_are_refused_with_the_cause(chat, body, param, cause):
    response = chat(**body)

    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert cause in response.json()["error"]["message"]
