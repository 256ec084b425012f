"""A chat that is too long, with `truncation: "auto"`."""

from dataclasses import replace

import pytest

from app.engine.input_processor import process_inputs
from app.errors import ContextLengthExceeded
from app.messages import ChatPrompt
from app.messages.openai_form import tool_call
from app.text.chat_template import ChatTemplateConfig
from tests.text.asking import request

RULES = {"role": "system", "content": "Answer in French."}


def turn(number, words=20):
    return [
        {"role": "user", "content": f"Question {number}." + " word" * words},
        {"role": "assistant", "content": f"Answer {number}."},
    ]


def step(number):
    return [
        {"role": "assistant", "content": "", "tool_calls": [tool_call(str(number), "f", {})]},
        {"role": "tool", "content": f"Result {number}." + " word" * 40, "tool_call_id": str(number)},
    ]


@pytest.fixture
def served(model):
    return replace(model(ChatTemplateConfig()), context_length=256)


def shortened(served, messages, max_tokens=40):
    [prompt] = process_inputs(
        served, request(prompt=ChatPrompt(messages), max_tokens=max_tokens, drops_old_turns=True)
    )
    return prompt.token_ids, prompt.truncated


def test_the_fewest_whole_turns_go_and_the_instructions_stay(served):
    turns = [message for number in range(30) for message in turn(number)][:-1]
    later_rules = {"role": "developer", "content": "Be polite."}
    fitting = (served.tokenize(ChatPrompt([RULES, later_rules, *turns[start:]])) for start in range(0, 60, 2))
    wanted = next(ids for ids in fitting if len(ids) <= 256 - 40)
    assert shortened(served, [RULES, *turns[:2], later_rules, *turns[2:]]) == (wanted, True)
    assert "Question 28" in served.decode(wanted)


def test_a_chat_that_fits_is_left_alone(served):
    for messages in ([RULES, *turn(0), turn(1)[0]], [RULES, turn(0, words=200)[0]]):
        assert shortened(served, messages, None) == (served.encode(ChatPrompt(messages)).token_ids, False)


def test_a_long_run_of_calls_loses_its_first_steps_and_keeps_its_question(served):
    steps = [message for number in range(9) for message in step(number)]
    ids, _ = shortened(served, [RULES, *turn(0), turn(1)[0], *steps])
    assert ids == served.encode(ChatPrompt([RULES, turn(1)[0], *steps[-4:]])).token_ids


def test_one_message_that_is_too_long_loses_its_start(served):
    ids, truncated = shortened(served, [RULES, {"role": "user", "content": "word " * 900 + "Why?"}])
    text = served.decode(ids)
    assert (len(ids), truncated, RULES["content"] in text, "word Why?" in text) == (
        256 - 40,
        True,
        True,
        True,
    )


def test_instructions_that_are_too_long_are_refused(served):
    with pytest.raises(ContextLengthExceeded, match="instructions"):
        shortened(served, [{"role": "system", "content": "word " * 900}, turn(0)[0]])
