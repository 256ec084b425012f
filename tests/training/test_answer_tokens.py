"""Training learns the assistant's tokens alone, after exactly the prompt that a server would give."""

import json
from dataclasses import replace

import pytest

from app.cli.evaluation.dataset import read_dataset
from app.cli.training_rows import read_rows
from app.text.chat_template import ChatTemplateConfig
from app.training.sequences import ChatEncoder
from tests.checkpoints import save_decoder
from tests.text.templates import TEMPLATES, with_template
from tests.tokenizer_cache import tokenizer_cache  # noqa: F401

END = "<|im_end|>"
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\nTEXT<|im_end|>\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"


def template(text="{{ m.content }}", opening=""):
    return ChatTemplateConfig(TURNS.replace("TEXT", text) + PROMPT.replace("OPENING", opening))


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("base"))


@pytest.fixture
def learned(base, tmp_path):
    """Gives the learned text of each sequence, after checking each prompt against the server's."""

    def learned(messages, config=None, **columns):
        (path := tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages, **columns}))
        [row], _ = read_rows([path], None, None, read_dataset)
        encoder = ChatEncoder(base, {})
        encoder.tokenizer = tokenizer = with_template(encoder.tokenizer, config or ChatTemplateConfig())
        sequences = encoder.encode(row)
        prompts = [s.token_ids[:i] for s in sequences for i in s.learned if i - 1 not in s.learned]
        chats = [replace(row.chat, messages=row.chat.messages[:index]) for index in row.answers]
        assert prompts == list(map(tokenizer.encode, chats))
        return [tokenizer.vocabulary.decode([s.token_ids[i] for i in s.learned]) for s in sequences]

    return learned


def test_every_answer_of_a_chat_is_learned_in_one_sequence(learned):
    assert learned(turns("Hi", "Yes?", "Tea?", "茶 🍵", "Thanks")) == [f"Yes?{END}茶 🍵{END}"]


def test_an_answer_with_a_weight_of_zero_is_not_learned(learned):
    messages = turns("Hi", "Wrong", "Tea?", "Right")
    messages[1]["weight"] = 0
    assert learned(messages, system="Be brief.") == [f"Right{END}"]


def test_an_answer_that_would_merge_with_the_prompts_last_token(learned):
    assert learned(turns("Code", "\n    pass")) == [f"\n    pass{END}"]


def test_a_control_token_in_an_answer_does_not_end_it(learned):
    assert learned(turns("Which?", f"It is {END}, I think.")) == [f"It is {END}, I think.{END}"]


def test_a_template_that_drops_earlier_reasoning_gives_a_sequence_for_each_answer(learned):
    text = "{{ '<think>' + m.reasoning_content + '</think>' if loop.last and m.reasoning_content }}"
    messages = [
        each | {"reasoning_content": "Hm"} if each["content"].isdigit() else each for each in turns(*"a1b2")
    ]
    assert learned(messages, template(text + "{{ m.content }}")) == [
        f"<think>Hm</think>{n}{END}" for n in "12"
    ]


def test_reasoning_that_the_prompt_opens_is_closed(learned):
    assert learned(turns("Hi", "Yes?"), template(opening="<think>\n")) == [f"\n</think>\n\nYes?{END}"]


def test_a_prompt_that_has_more_than_the_template_writes_before_an_answer(learned):
    assert learned(turns("Hi", "Probes"), template(opening="<think></think>")) == [f"Probes{END}"]


def test_a_template_that_rewrites_the_last_question(learned):
    text = "{{ 'Answer this: ' if loop.last and m.role == 'user' }}{{ m.content }}"
    assert learned(turns("Hi", "7"), template(text)) == [f"7{END}"]


def test_a_template_that_ends_no_answer(learned):
    config = ChatTemplateConfig(template().default.replace("<|im_end|>\n", ""))
    assert learned(turns("Hi", "Yes"), config) == [f"Yes{END}"]


@pytest.mark.parametrize("name", [None, *TEMPLATES])
def test_calls_are_learned_and_their_results_are_not(learned, name):
    call = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        *turns("Umbrella?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "Sleet"},
        {"role": "assistant", "content": "Take it."},
    ]
    text = "".join(learned(messages, TEMPLATES.get(name), tools=[{"name": "weather"}]))
    assert "Oslo" in text and text.endswith(f"Take it.{END}")
    assert "Sleet" not in text and "Umbrella" not in text and "<|im_start|>" not in text
