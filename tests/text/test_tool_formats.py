"""Each named tool call format, as a chat template of its own from which we must derive it again."""

import json
import random
from dataclasses import replace
from typing import get_args

import pytest

from app.config.generator import ToolFormat
from app.engine.input_processor import process_inputs
from app.errors import InvalidRequest
from app.messages import ChatPrompt, Constraint, Tool, ToolChoice
from app.text.chat_template import ChatTemplateConfig
from app.text.history import write_calls
from app.text.output_parser import OutputParser
from app.text.tool_formats import CALL_TEMPLATES
from tests.text.schemas import PYDANTIC_SCHEMAS, call_at_random, check_call
from tests.text.scripted import asked, play

STRING = {"type": "string"}
PROPERTIES = {
    "path": STRING,
    "text": {"type": "string", "minLength": 1},
    "line": {"type": ["integer", "null"]},
    "note": {"anyOf": [STRING, {"type": "null"}]},
    "mode": {"enum": ["keep", "7"]},
    "edits": {
        "type": "array",
        "items": {"type": "object", "properties": {"old": STRING, "all": {"type": "boolean"}}},
    },
}
TOOLS = (Tool("edit", "Edits.", {"properties": PROPERTIES, "required": ["text"]}), Tool("edit.undo"))
EDIT = {
    "path": "42",
    "text": ' <p class="a">\n\tit\'s \\n 北京 {}</p>\n',
    "line": -7,
    "note": None,
    "mode": "7",
    "edits": [{"old": "a, b: ]}", "all": True}],
}
CALLS = [("edit", EDIT), ("edit.undo", {}), ("edit", {"text": "true"})]
ONE_OF_EACH_KIND = ["hermes", "qwen3_coder", "deepseek_dsml", "gemma4", "lfm2"]


def template_writing(name, turn="{{ m.content }}CALLS<|im_end|>"):
    calls = "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}"
    source = (
        "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        + turn.replace("CALLS", calls + CALL_TEMPLATES[name] + "{% endif %}")
        + "\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return ChatTemplateConfig(source)


def parsed(answer):
    return [(name, json.loads(arguments)) for name, arguments in answer.calls]


def test_the_config_names_every_format():
    assert set(get_args(ToolFormat)) == CALL_TEMPLATES.keys()


@pytest.mark.parametrize("name", CALL_TEMPLATES)
@pytest.mark.parametrize("by_config", [False, True])
def test_calls_come_back_as_they_were_written_and_stream(model, name, by_config):
    served = model(ChatTemplateConfig(tool_format=name) if by_config else template_writing(name))
    answer = play(served, asked(TOOLS, max_tokens=900), write_calls(name, CALLS))

    assert (answer.text, parsed(answer), answer.finish) == ("", CALLS, "tool_calls")
    assert sum(bool(delta.calls) for delta in answer.deltas) > 20
    assert (served.profile.warning, served.profile.describes_tools) == (None, not by_config)


@pytest.mark.parametrize("name", CALL_TEMPLATES)
def test_how_the_text_is_cut_makes_no_difference(model, name):
    spec = process_inputs(model(template_writing(name)), asked(TOOLS))[0].grammars.spec
    results = set()
    for seed in range(12):
        rng, parser, rest = random.Random(seed), OutputParser(spec), write_calls(name, CALLS)
        while rest:
            size = rng.randint(1, 1 + seed**2)
            parser.push(rest[:size])
            rest = rest[size:]
        parser.finish()
        results.add(parser.take().tool_calls)
    [calls] = results
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "lfm2"])
def test_tagged_arguments_may_come_in_any_order(model, name):
    backwards = [("edit", dict(reversed(EDIT.items())))]
    assert (
        parsed(play(model(template_writing(name)), asked(TOOLS), write_calls(name, backwards))) == backwards
    )


def test_pythons_spelling_of_values_is_understood(model):
    script = "<|tool_call_start|>[edit(text='it\\'s', line=None, edits=[{'all': True}])]<|tool_call_end|>"
    expected = {"text": "it's", "line": None, "edits": [{"all": True}]}
    assert parsed(play(model(template_writing("lfm2")), asked(TOOLS), script)) == [("edit", expected)]


def test_harmonys_channels_are_separated(model):
    turn = (
        "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
        "{% endif %}{% if m.content %}<|channel|>final<|message|>{{ m.content }}{% endif %}CALLS<|im_end|>"
    )
    harmony = model(template_writing("harmony", turn))
    reasoning = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    final = play(harmony, asked(TOOLS), reasoning + "<|channel|>final<|message|>Yes.")
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    call = play(harmony, asked(TOOLS), reasoning + preamble + write_calls("harmony", CALLS[2:]))
    choice = play(
        harmony,
        asked(constraint=Constraint("choice", ["No."], "p")),
        reasoning + "<|channel|>final<|message|>No.",
    )
    earlier = ChatPrompt([{"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}])

    assert (final.reasoning, final.text, choice.reasoning, choice.text) == ("Hm.", "Yes.", "Hm.", "No.")
    assert (call.reasoning, call.text, parsed(call)) == ("Hm.", "Wait.", CALLS[2:])
    assert reasoning in harmony.decode(harmony.encode(earlier).token_ids)


def test_a_format_that_we_cannot_read_is_kept_out_of_the_prompt_with_a_warning(model):
    yaml = "{% for c in m.tool_calls %}{{ c.function.name }} {{ c.function.arguments | length }}{% endfor %}"
    served = model(template_writing("hermes", "{{ m.content }}" + yaml + "<|im_end|>"))
    prompt = served.decode(served.encode(asked(TOOLS).prompt).token_ids)
    assert "tool_format" in served.profile.warning
    assert "Tools: " not in prompt and "<tool_call>" in prompt


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_random_calls_satisfy_pydantics_schemas_or_say_what_they_ignore(model, name):
    served = model(ChatTemplateConfig(tool_format=name))
    outcomes = {key: check_call(served, schema, seed=0) for key, schema in PYDANTIC_SCHEMAS.items()}
    assert sum(outcome == () for outcome in outcomes.values()) > 0.7 * len(outcomes)
    assert outcomes["set"] in (("tools.f.uniqueItems",), None)
    assert outcomes["path"] in ((), None), "an unknown format is only an annotation"


def test_a_strict_schema_is_refused_for_what_cannot_be_enforced(model):
    with pytest.raises(InvalidRequest, match=r"'f'.*uniqueItems.*without `strict`"):
        call_at_random(model("hermes"), PYDANTIC_SCHEMAS["set"], 0, strict=True)


ONLY_V = {"patternProperties": {"^v$": {"enum": [7, "a"]}}, "additionalProperties": False}


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize(
    "value",
    [
        {"type": "object", "properties": {"a": {"$ref": "#/$defs/endless"}}, "additionalProperties": False},
        {"type": "array", "items": {"$ref": "#/$defs/endless"}},
        {
            "type": "object",
            "properties": {f"k{i}": {"type": "null"} for i in range(900)},
            "additionalProperties": False,
        },
        {"type": "string", "pattern": r"\d", "minLength": 12, "maxLength": 40},
        {"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083},
        {"type": "object", "properties": {"v": {"type": "integer"}}, "required": ["v"]} | ONLY_V,
        {"type": "object", "required": ["v"]} | ONLY_V,
        {"type": "object", "required": ["v"], "propertyNames": {"pattern": "^v$"}},
    ],
    ids=[
        "endless key",
        "endless item",
        "900 keys",
        "pattern and length",
        "url",
        "listed",
        "required",
        "named",
    ],
)
def test_a_satisfiable_schema_has_no_dead_end(model, name, value):
    endless = {"type": "object", "properties": {"next": {"$ref": "#/$defs/endless"}}, "required": ["next"]}
    schema = {"properties": {"v": value}, "required": ["v"], "$defs": {"endless": endless}}
    served = model(ChatTemplateConfig(tool_format=name))
    assert () in {check_call(served, schema, seed) for seed in range(4)}


def test_a_forced_call_works_with_a_tokenizer_that_adds_a_leading_space(sentencepiece_model):
    request = asked(TOOLS[1:], thinking=False, tool_choice=ToolChoice("required", parallel=False))
    for seed in range(5):
        assert play(sentencepiece_model, request, seed=seed).calls == [("edit.undo", "{}")]
    one_of = replace(asked(), constraint=Constraint("json", {"const": {"key": "some value"}}, "p"))
    assert json.loads(play(sentencepiece_model, one_of).text) == {"key": "some value"}


def test_a_model_may_escape_any_character_in_json(model):
    arguments = json.dumps({"text": "你好 🚂"})
    script = f'<tool_call>\n{{"name": "edit", "arguments": {arguments}}}\n</tool_call>'
    assert play(model("hermes"), asked(TOOLS, thinking=False), script).calls == [("edit", arguments)]
