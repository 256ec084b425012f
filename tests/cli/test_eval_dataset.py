"""The layouts that `roundhouse eval` reads, and what it says of a file that it cannot read."""

import json

import pytest

from app.cli.evaluation import dataset
from app.cli.evaluation.dataset import read_dataset
from app.cli.evaluation.turns import message_text
from app.errors import LoadError
from tests.servers import ROOT


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


SYSTEM = {"role": "system", "content": "Be brief."}
PROMPT, ANSWER = "Sum up:\n\nCafé, tea", "Drinks"
CHAT = [user(PROMPT), assistant(ANSWER)]


def quoted(value):
    return '"' + json.dumps(value).replace('"', '""') + '"'


SAME = {
    "plain.csv": f'prompt,expected\n"{PROMPT}",{ANSWER}\n',
    "excel.csv": f'\ufeffsep=;\nID;Question;Expected Output\n1;"{PROMPT}";{ANSWER}\n;;\n'.replace(
        "\n", "\r\n"
    ),
    "title.tsv": f'Second draft\n\nAnswer\tInput\n{ANSWER}\t"{PROMPT}"',
    "results.csv": f'input,output,expected\n"{PROMPT}",Food,{ANSWER}\n',
    "chats.csv": f"messages\n{quoted(CHAT)}\n",
    "completion.jsonl": json.dumps({"prompt": PROMPT, "completion": f" {ANSWER}\n"}),
    "openai.jsonl": json.dumps({"messages": [user(PROMPT), assistant(ANSWER) | {"weight": 1}]}),
    "ultrachat.jsonl": json.dumps({"prompt": "Unused", "messages": CHAT, "label": "unused"}),
    "trl.jsonl": json.dumps({"prompt": CHAT[:1], "completion": CHAT[1:]}),
    "dolly.jsonl": json.dumps({"instruction": "Sum up:", "context": "Café, tea", "response": ANSWER}),
    "alpaca.json": json.dumps([{"instruction": "Sum up:", "input": "Café, tea", "output": ANSWER}], indent=2),
    "no-input.json": json.dumps([{"instruction": PROMPT, "input": "", "output": ANSWER, "text": "unused"}]),
    "lmsys.jsonl": json.dumps({"conversation": [turn | {"tool_calls": None} for turn in CHAT]}),
    "dpo.jsonl": json.dumps({"prompt": PROMPT, "chosen": ANSWER, "rejected": "Food"}),
    "dpo-chats.jsonl": json.dumps({"prompt": PROMPT, "chosen": CHAT}),
    "dpo-implicit.jsonl": json.dumps({"chosen": CHAT, "rejected": [CHAT[0], assistant("Food")]}),
    "dpo-sharegpt.jsonl": json.dumps({"conversations": CHAT[:1], "chosen": {"from": "gpt", "value": ANSWER}}),
    "dpo.csv": "prompt,chosen\n" + ",".join(map(quoted, [CHAT[:1], CHAT[1]])),
    "sharegpt.json": json.dumps(
        [{"id": 1, "conversations": [{"from": "human", "value": PROMPT}, {"from": "gpt", "value": ANSWER}]}]
    ),
}

REFUSED = {
    "no-header.csv": ("Hi,Hello\n", "no line names the columns.*--prompt-column"),
    "twice.csv": ("prompt,answer,Answer\na,b,c\n", "no column twice"),
    "no-rows.csv": ("prompt,expected\n", "has no rows"),
    "no-prompt.csv": ("prompt,expected\na,b\n,c\n", "line 3 has nothing in 'prompt'"),
    "comma.csv": ("prompt,expected\na,SELECT b, c\n", "line 2 should have 2 columns, not 3"),
    "keys.json": ('[\n{"prompt": "a"},\n\n{\n"ask": "b"}]', "line 4 should be one object"),
    "cut.json": ('[\n{"prompt": "a"},\n{"prompt"', "line 3 is not JSON"),
    "deep.json": ("[" * 100_000, "nested too deeply"),
    "role.jsonl": ('{"messages": [{"role": "cat"}]}', "line 1 has no known role in message 1"),
    "empty.jsonl": ('{"messages": []}', "line 1 has no messages"),
    "text.jsonl": ('{"messages": "Hi"}', "line 1 should have a JSON array in 'messages'"),
    "no-user.jsonl": (json.dumps({"messages": CHAT[1:]}), "line 1 has no message from the user"),
    "audio.jsonl": (json.dumps({"messages": [user([{"type": "input_audio"}])]}), "other than text"),
    "number.jsonl": (json.dumps({"messages": [user(5)]}), "other than text"),
    "call.jsonl": ('{"messages": [{"from": "function_call", "value": "f(1)"}]}', "tool calls in message 1"),
    "no-text.jsonl": ('{"messages": [{"from": "human", "text": "Hi"}]}', "no 'content' or 'value'"),
    "history.jsonl": ('{"prompt": "a", "history": ["b"]}', "pairs of a prompt and an answer"),
    "surrogate.jsonl": ('{"prompt": "\\ud800"}', "line 1 has half of a surrogate pair"),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return read_dataset(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("name", SAME)
def test_every_layout_gives_the_same_chat(read, name):
    [example] = read(name, SAME[name])
    assert [*example.messages, example.expected] == CHAT


@pytest.mark.parametrize("name", REFUSED)
def test_errors_name_the_line_and_the_cause(read, name):
    content, cause = REFUSED[name]
    with pytest.raises(LoadError, match=f"{name}: .*{cause}"):
        read(name, content)


def test_named_columns_replace_the_usual_ones(read):
    table = "Ask,input,answer,Gold SQL,system,tools\na,b,c,d,e,f\n"
    [example] = read("a.csv", table, prompt_column="ask", expected_column="Gold SQL")
    assert (example.messages, example.expected_text) == ([user("a")], "d")
    with pytest.raises(LoadError, match="'prompt' and 'sql'"):
        read("a.csv", table, expected_column="sql")


def test_a_rows_system_prompt_and_history_come_before_its_prompt(read):
    rows = [{"system": "Be brief.", "history": [["a", "b"]], "instruction": "c"}, {"prompt": "d"}]
    own, other = read("a.json", rows, system="Be kind.")
    assert own.messages == [SYSTEM, user("a"), assistant("b"), user("c")]
    assert other.messages == [SYSTEM | {"content": "Be kind."}, user("d")]


def test_an_expected_answer_may_be_any_json_value_or_missing(read):
    rows = [{"prompt": "a", "expected": value} for value in (0, False, {"é": [1]}, "", None)]
    assert [each.expected_text for each in read("a.json", rows)] == ["0", "false", '{"é": [1]}', None, None]


def test_an_expected_tool_call_is_compared_without_its_id(read):
    call = {"id": "x", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    tools = [{"type": "function", "function": {"name": "weather"}}]
    row = {"messages": [user("Oslo?"), {"role": "assistant", "tool_calls": [call]}], "tools": tools}
    [example] = read("a.jsonl", row)
    assert json.loads(example.expected_text) == [{"name": "weather", "arguments": {"city": "Oslo"}}]
    assert example.tools == tools


@pytest.mark.parametrize("name", [name for name in SAME if name.startswith("dpo")])
def test_preference_data_with_its_column_named(read, name):
    [example] = read(name, SAME[name], expected_column="chosen")
    assert [*example.messages, example.expected] == CHAT


def test_json_that_only_has_a_role_is_no_message(read):
    rows = [{"prompt": "a", "expected": value} for value in ({"role": "model"}, [{"role": "user"}])]
    assert [each.expected_text for each in read("a.json", rows)] == [json.dumps(r["expected"]) for r in rows]


CALLS = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Rome")]


@pytest.mark.parametrize(
    "turns",
    [
        [{"from": "function_call", "value": json.dumps(CALLS)}],
        [
            {
                "from": "function_call",
                "value": "".join(f"<tool_call>{json.dumps(c)}</tool_call>" for c in CALLS),
            }
        ],
        [{"role": "tool_call", "content": json.dumps(call)} for call in CALLS],
        [{"role": "assistant", "tool_calls": CALLS}],
        [{"role": "assistant", "tool_calls": json.dumps([{"function": call} for call in CALLS])}],
    ],
)
def test_each_way_to_write_calls_and_their_results(read, turns):
    results = [{"from": "observation", "value": {"°C": 3}}, {"role": "tool_response", "content": "Warm"}]
    [example] = read("a.jsonl", {"conversations": [user("Where?"), *turns, *results, assistant("Rome")]})
    _, asking, *answered = example.messages
    assert json.loads(message_text(asking)) == CALLS
    ids = [call["id"] for call in asking["tool_calls"]]
    assert [(each["role"], each["tool_call_id"], each["content"]) for each in answered] == [
        ("tool", ids[0], '{"°C": 3}'),
        ("tool", ids[1], "Warm"),
    ]


def test_a_cell_may_hold_a_long_document(read):
    [example] = read("a.csv", f"prompt,expected\n{'a' * 200_000},b\n")
    assert example.messages == [user("a" * 200_000)]


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(dataset.MAX_FILE_MIB * 2**20 + 1)
    with pytest.raises(LoadError, match="over the limit of 512 MiB"):
        read_dataset(tmp_path / "a.csv")


def test_the_demo_file_is_read_whole_or_up_to_a_limit():
    assert len(read_dataset(ROOT / "demos/sql-eval.csv")) == 12
    assert [each.line for each in read_dataset(ROOT / "demos/sql-eval.csv", limit=2)] == [2, 3]
