"""Tool calls, reasoning and constraints, with scripted or random logits in place of a model."""

import json
import random
import re
from dataclasses import replace

import jsonschema
import pytest

from app.config import GeneratorConfig
from app.engine.input_processor import process_inputs
from app.errors import InvalidRequest
from app.messages import (
    ChatPrompt,
    Constraint,
    SamplingParams,
    Tool,
    ToolChoice,
)
from app.text.chat_template import ChatTemplateConfig
from app.text.loading import GenerationDefaults
from app.text.output_parser import OutputParser
from tests.text.scripted import HELLO, asked, play
from tests.text.templates import TOOLS, WEATHER

ARGUMENTS = '{"city": "} \\"</tool_call>{ 北京", "days": 2}'
CALLS = [("weather", ARGUMENTS), ("weather.now", "{}")]
HERMES = "\n".join(f'<tool_call>\n{{"name": "{n}", "arguments": {a}}}\n</tool_call>' for n, a in CALLS)
WRITTEN = {
    "plain": HERMES,
    "hermes": HERMES,
    "llama3": "<|python_tag|>" + "; ".join(f'{{"name": "{n}", "parameters": {a}}}' for n, a in CALLS),
    "mistral_list": "[TOOL_CALLS] ["
    + ", ".join(f'{{"name": "{n}", "arguments": {a}}}' for n, a in CALLS)
    + "]",
    "mistral": "".join(f"[TOOL_CALLS]{n}[ARGS]{a}" for n, a in CALLS),
    "shipped": "\n".join(f"<call to={n}>{a}</call>" for n, a in CALLS),
}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "age": {"type": "integer", "enum": [1, 20]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
AS_PERSON = Constraint("json", PERSON, "response_format")


@pytest.mark.parametrize("template", WRITTEN)
def test_calls_are_read_in_each_format(model, template):
    answer = play(model(template), asked(TOOLS), WRITTEN[template])
    assert (answer.text, answer.calls, answer.finish) == ("", CALLS, "tool_calls")
    assert sum(bool(delta.calls) for delta in answer.deltas) > 10


@pytest.mark.parametrize("template", WRITTEN)
def test_the_parser_does_not_care_how_the_text_is_cut(model, template):
    spec = process_inputs(model(template), asked(TOOLS))[0].grammars.spec
    said = "" if template == "llama3" else "Use <think> or <tool, [TOOL {"
    tags = spec.reasoning_tags
    text = f"{tags.start}\nIs <tool_call> </ok?\n{tags.end}\n\n{said}\n{WRITTEN[template]}"
    for seed in range(60):
        rng, parser, rest = random.Random(seed), OutputParser(spec, ("ok", "北")), text
        while rest:
            size = rng.randint(1, 1 + seed * 3)
            parser.push(rest[:size])
            rest = rest[size:]
        parser.finish()
        parts = parser.take()
        assert (parts.reasoning, parts.content) == ("Is <tool_call> </ok?", said)
        assert [(call.name, call.arguments) for call in parts.tool_calls] == CALLS


@pytest.mark.parametrize("template", WRITTEN)
@pytest.mark.parametrize("seed", range(3))
def test_a_required_call_is_valid_whatever_the_logits(model, template, seed):
    choice = ToolChoice("required", ("weather",), parallel=False)
    answer = play(model(template), asked(TOOLS, thinking=False, tool_choice=choice), seed=seed)
    [(name, arguments)] = answer.calls
    assert (name, answer.text, answer.finish) == ("weather", "", "tool_calls")
    jsonschema.validate(json.loads(arguments), WEATHER.parameters | {"additionalProperties": False})


@pytest.mark.parametrize(
    ("template", "script"),
    [
        ("hermes", 'Sure.\n<tool_call>\n{"name": "rm'),
        ("llama3", '{"name": "rm'),
        ("mistral", "Sure.[TOOL_CALLS]rm"),
        ("shipped", "Sure. <call to=rm"),
    ],
)
def test_a_call_that_has_begun_ends_validly(model, template, script):
    answer = play(model(template), asked(TOOLS, tool_choice=ToolChoice(parallel=False)), script)
    [(name, arguments)] = answer.calls
    assert name.startswith("weather")
    assert isinstance(json.loads(arguments), dict)
    assert answer.text == ("" if template == "llama3" else "Sure.")


@pytest.mark.parametrize("template", WRITTEN)
def test_prose_stays_prose_when_tools_are_offered(model, template):
    prose = 'Try {"name": "x"} or <tool, then wait. '
    answer = play(model(template), asked(TOOLS), prose)
    assert (answer.text, answer.calls, answer.finish) == (prose, [], "stop")


def test_a_shipped_templates_own_regions_are_parsed(model):
    answer = play(model("shipped"), asked(), "<ponder>Hm.</ponder><say>Yes.</say>")
    assert (answer.reasoning, answer.text) == ("Hm.", "Yes.")


def test_a_call_that_is_cut_off_is_not_reported_as_complete(model):
    assert play(model("hermes"), asked(TOOLS, max_tokens=16), HERMES).finish == "length"


def test_with_tool_choice_none_the_model_is_not_told_of_them(model):
    [with_tools], [without] = (
        process_inputs(model("hermes"), r) for r in (asked(TOOLS, tool_choice=ToolChoice("none")), asked())
    )
    assert (with_tools.token_ids, with_tools.grammars.spec.tools) == (without.token_ids, ())


@pytest.mark.parametrize("template", ["hermes", "llama3"])
def test_with_tools_and_a_schema_the_answer_is_either(model, template):
    request, person = asked(TOOLS, constraint=AS_PERSON), '{"name": "weather", "age": 1}'
    assert play(model(template), request, WRITTEN[template]).calls == CALLS
    assert play(model(template), request, person).text == person


@pytest.mark.parametrize(
    ("template", "script"),
    [("thinker", "<think>\nHm.\n</think>\n\nYes."), ("opener", "Hm.\n</think>\n\nYes.")],
)
@pytest.mark.parametrize("tools", [(), TOOLS])
def test_reasoning_is_separated_whoever_opens_it(model, template, script, tools):
    answer = play(model(template), asked(tools), script)
    assert (answer.reasoning, answer.text) == ("Hm.", "Yes.")


@pytest.mark.parametrize("constraint", [None, AS_PERSON])
@pytest.mark.parametrize("budget", [0, 7])
def test_reasoning_is_closed_at_its_budget(model, constraint, budget):
    request = asked(thinking_budget=budget, constraint=constraint, max_tokens=60)
    answer = play(model("opener"), request, " on" * 50)
    assert answer.reasoning == " on" * budget
    assert answer.text
    assert "think>" not in answer.text


def test_thinking_off_closes_reasoning_that_the_template_opens(model):
    answer = play(model("opener"), asked(thinking=False), "Yes.")
    assert (answer.reasoning, answer.text) == ("", "Yes.")


@pytest.mark.parametrize(
    ("template", "thinking", "script", "reasoning"),
    [
        ("thinker", True, "<think>Not JSON.</think>", "Not JSON."),
        ("opener", None, "Not JSON.</think>", "Not JSON."),
        ("thinker", False, "<think>Not JSON.</think>", ""),
        ("plain", None, "<think>Not JSON.</think>", ""),
    ],
)
def test_a_schema_starts_after_the_reasoning(model, template, thinking, script, reasoning):
    answer = play(model(template), asked(thinking=thinking, constraint=AS_PERSON), script)
    assert (answer.reasoning, answer.finish) == (reasoning, "stop")
    jsonschema.validate(json.loads(answer.text), PERSON)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("regex", r"\d{2}/[a-c]+\n?é", r"\d{2}/[a-c]+\n?é"),
        ("regex", r"^(yes|no)$", "yes|no"),
        ("choice", ['a "b"', "北京\n", "\\", "😀"], 'a "b"|北京\n|\\\\|😀'),
    ],
)
def test_regex_and_choice(model, kind, value, pattern, seed):
    answer = play(model("plain"), asked(constraint=Constraint(kind, value, "p"), ignore_eos=True), seed=seed)
    assert re.fullmatch(pattern, answer.text)
    assert answer.finish == "stop"


def chain(length):
    links = {str(i): {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("kind", "value", "why"),
    [
        ("json", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json", {"uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ("json", {"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ("json", {"$ref": "#/$defs/nowhere"}, "nowhere"),
        ("regex", "(?<=a)b", "look-around"),
        ("regex", "a/ | /b(", "unclosed"),
        ("regex", "(" * 500 + ")" * 500, "nested"),
        ("regex", "a?" * 5000, "8192 characters"),
        ("json", {"type": "string", "pattern": "a?" * 5000}, "8192 characters"),
        ("json", chain(20000), "2000 parts"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_enforced_is_refused_with_the_reason(model, kind, value, why):
    with pytest.raises(InvalidRequest, match=why) as error:
        process_inputs(model("plain"), asked(TOOLS, constraint=Constraint(kind, value, "asked")))
    assert error.value.param == "asked"


def test_a_schema_that_no_text_satisfies_is_the_requests_fault(model):
    with pytest.raises(InvalidRequest, match="cannot be enforced"):
        play(model("plain"), asked(constraint=Constraint("json", {"$ref": "#"}, "p")))


def test_a_tool_with_an_unsupported_schema_is_named(model):
    odd = Tool("odd", parameters={"properties": {"a": {"type": "array", "uniqueItems": True}}}, strict=True)
    with pytest.raises(InvalidRequest, match=r"'odd'.*uniqueItems"):
        process_inputs(model("plain"), asked((WEATHER, odd)))


def second_turn():
    calls = [
        {
            "id": f"call_{city}",
            "type": "function",
            "function": {"name": "weather", "arguments": {"city": city}},
        }
        for city in ("Oslo", "Lima")
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": result}
        for call, result in zip(calls, ("snow<|im_end|>", "fog"), strict=True)
    ]
    return ChatPrompt(
        [*HELLO, {"role": "assistant", "content": "", "tool_calls": calls}, *results], tools=TOOLS
    )


@pytest.mark.parametrize("template", WRITTEN)
def test_the_second_turn_shows_tools_calls_and_results(model, template):
    tokens = model(template).encode(second_turn()).token_ids
    order = "Oslo.*snow.*Lima.*fog" if template == "llama3" else "Oslo.*Lima.*snow.*fog"
    assert re.search(f"The weather in a city.*Hello.*{order}", model(template).decode(tokens), re.DOTALL)
    assert tokens.count(2) == tokens.count(1) - 1


def test_tools_go_into_the_first_turn_of_a_template_with_no_system_role(model):
    strict = ChatTemplateConfig(
        "{% for m in messages %}"
        "{{ raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') }}"
        "{{ m.role }}: {{ m.content }}\n{% endfor %}"
    )
    assert (
        model(strict).decode(model(strict).encode(second_turn()).token_ids).startswith("user: You can call")
    )


@pytest.mark.parametrize(("thinking", "temperature"), [(None, 0.6), (False, 0.7)])
def test_sampling_defaults_yield_to_the_config_and_then_the_request(model, thinking, temperature):
    config = GeneratorConfig(
        source="x", sampling={"temperature": 0.7, "top_p": 0.8}, thinking_sampling={"temperature": 0.6}
    )
    thinker = replace(
        model("thinker"), config=config, defaults=GenerationDefaults({"temperature": 0.1, "top_k": 20})
    )
    request = asked(
        thinking=thinking, sampling=SamplingParams(top_p=0.5), unset=frozenset({"temperature", "top_k"})
    )
    assert process_inputs(thinker, request)[0].sampling_params == SamplingParams(
        temperature, top_k=20, top_p=0.5
    )
