import pytest

from app.messages import Constraint
from tests.http.scripts import CITIES, QUESTION, STRUCTURED, Weather

OBJECT = {"type": "object"}


def test_the_sdk_parses_an_answer_that_follows_reasoning(openai_sdk, backend):
    backend.events = STRUCTURED
    whole = openai_sdk.chat.completions.parse(**QUESTION, response_format=Weather)
    with openai_sdk.chat.completions.stream(**QUESTION, response_format=Weather) as stream:
        streamed = stream.get_final_completion()

    for message in (whole.choices[0].message, streamed.choices[0].message):
        assert (message.parsed, message.reasoning_content) == (CITIES[0], "Hm.")
    assert backend.requests[0].constraint.value["required"] == ["city"]


@pytest.mark.parametrize(
    ("body", "constraint"),
    [
        ({"response_format": {"type": "text"}}, None),
        ({"response_format": {"type": "json_object"}}, Constraint("json", OBJECT, "response_format", False)),
        ({"structured_outputs": {"json": {}}}, Constraint("json", {}, "structured_outputs.json")),
        (
            {"structured_outputs": {"json_object": True}},
            Constraint("json", OBJECT, "structured_outputs.json_object"),
        ),
        ({"structured_outputs": {"regex": "a+"}}, Constraint("regex", "a+", "structured_outputs.regex")),
        ({"structured_outputs": {"choice": ["a"]}}, Constraint("choice", ["a"], "structured_outputs.choice")),
        ({"guided_json": '{"type": "object"}'}, Constraint("json", OBJECT, "guided_json")),
        ({"structured_outputs": {"grammar": "g"}}, Constraint("grammar", "g", "structured_outputs.grammar")),
        ({"guided_regex": "a+"}, Constraint("regex", "a+", "guided_regex")),
        ({"guided_choice": ["a", "b"]}, Constraint("choice", ["a", "b"], "guided_choice")),
    ],
)
def test_every_spelling_becomes_one_constraint_on_both_routes(chat, client, backend, body, constraint):
    chat(**body)
    client.post("/v1/completions", json={"model": "chat", "prompt": "a"} | body)
    assert [request.constraint for request in backend.requests] == [constraint, constraint]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.choice"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": 1}}},
            "response_format.json_schema.schema",
        ),
        ({"guided_choice": []}, "guided_choice"),
    ],
)
def test_a_faulty_or_second_constraint_is_refused(chat, body, param):
    response = chat(**body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
