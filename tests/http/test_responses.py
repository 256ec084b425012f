import pytest
from openai import BadRequestError, pydantic_function_tool

from app.errors import ModelFault
from app.messages import Constraint, Delta, ToolChoice
from tests.http.scripts import CALLING, CITIES, STRUCTURED, Weather, second_turn

ASK = {"model": "chat", "input": "Hi"}
TOOL = {"type": "function", "name": "f", "parameters": None, "strict": False}


def respond(sdk, streamed, **request):
    if not streamed:
        return sdk.responses.parse(**ASK | request)
    with sdk.responses.stream(**ASK | request) as stream:
        return stream.get_final_response()


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_works_with_the_sdks_own_objects(openai_sdk, backend, streamed):
    backend.events = CALLING
    response = respond(openai_sdk, streamed, tools=[pydantic_function_tool(Weather)], store=True)
    calls = response.output[2:]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain"} for call in calls]
    respond(openai_sdk, streamed, input=[{"role": "user", "content": "Hi"}, *response.output, *results])

    assert [call.parsed_arguments for call in calls] == CITIES
    assert (response.status, response.store, response.tools[0].name) == ("completed", True, "Weather")
    assert (response.usage.total_tokens, response.usage.output_tokens_details.reasoning_tokens) == (11, 2)
    assert backend.requests[1].prompt.messages == second_turn([call.call_id for call in calls])


@pytest.mark.parametrize("streamed", [False, True])
def test_the_sdk_parses_an_answer_that_follows_reasoning(openai_sdk, backend, streamed):
    backend.events = STRUCTURED
    response = respond(openai_sdk, streamed, text_format=Weather)

    assert (response.output_parsed, response.output[0].content[0].text) == (CITIES[0], "Hm.")
    assert response.text.format.schema_ == backend.requests[0].constraint.value


def test_each_item_is_opened_filled_and_closed_before_the_next(openai_sdk, backend):
    backend.events = CALLING
    events = list(openai_sdk.responses.create(**ASK, stream=True))

    def item(stream, has_part=True):
        inner = [f"{stream}.delta", f"{stream}.delta", f"{stream}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    items = item("reasoning_text") + item("output_text") + 2 * item("function_call_arguments", False)
    assert [event.type[len("response.") :] for event in events] == [
        "created",
        "in_progress",
        *items,
        "completed",
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output


def test_every_parameter_reaches_the_generator(openai_sdk, backend):
    parts = [{"type": "input_text", "text": "one"}, {"type": "input_text", "text": "two"}]
    response = openai_sdk.responses.create(
        model="auto",
        instructions="Be brief.",
        input=[{"role": "user", "content": parts}],
        tools=[TOOL],
        tool_choice={
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "f"}],
        },
        parallel_tool_calls=False,
        text={"format": {"type": "json_object"}},
        reasoning={"effort": "low", "summary": "auto"},
        include=["reasoning.encrypted_content"],
        max_output_tokens=9,
        temperature=0.5,
    )
    request = backend.requests[-1]

    assert request.prompt.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "one\ntwo"},
    ]
    assert request.tool_choice == ToolChoice("required", ("f",), parallel=False)
    assert request.constraint == Constraint("json", {"type": "object"}, "text.format", strict=False)
    assert (request.prompt.template_kwargs, request.thinking_budget) == ({"enable_thinking": True}, 512)
    assert (request.max_tokens, request.sampling.temperature) == (9, 0.5)
    assert (response.model, response.temperature, response.top_p) == ("sql", 0.5, 1)


def test_running_out_of_tokens_is_incomplete(openai_sdk, backend):
    backend.events[-1] = Delta("lo", [3], "length")
    *_, last = openai_sdk.responses.create(**ASK, stream=True)

    assert last.type == "response.incomplete"
    for response in (last.response, openai_sdk.responses.create(**ASK)):
        assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
        assert (response.incomplete_details.reason, response.output_text) == ("max_output_tokens", "Hello")


def test_a_late_failure_ends_the_stream_with_what_there_was(openai_sdk, backend):
    backend.events[-1] = ModelFault("NaN")
    *_, last = openai_sdk.responses.create(**ASK, stream=True)

    assert (last.type, last.response.status) == ("response.failed", "failed")
    assert (last.response.error.message, last.response.output_text) == ("NaN", "Hel")


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "There is no response"),
        ({"conversation": "conv_1"}, "conversation", "use 'previous_response_id'"),
        ({"background": True}, "background", "stream it"),
        ({"input": [{"id": "msg_1"}]}, "input", "There is no item"),
        ({"input": [{"type": "telegram"}]}, "input.0.type", "'function_call'"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input.0.content.0",
            "no audio, video or files",
        ),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "forces 'web_search'"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "name": "g"}}, "tool_choice", "names 'g'"),
        ({"truncation": "middle"}, "truncation", "'auto' or 'disabled'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_cause(openai_sdk, body, param, cause):
    with pytest.raises(BadRequestError) as caught:
        openai_sdk.responses.create(**ASK | body)

    assert caught.value.param == param
    assert cause in caught.value.body["message"]
