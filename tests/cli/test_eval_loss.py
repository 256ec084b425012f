"""The loss that `roundhouse eval` reports, against transformers and PEFT."""

import json
from functools import partial

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from app.cli.connection import Connection
from app.cli.evaluation.client import ModelClient
from app.cli.evaluation.dataset import ChatExample, read_dataset
from app.cli.evaluation.metrics import summarize
from app.cli.evaluation.runner import run_examples
from app.client import LocalClient
from tests.checkpoints import save_adapter, save_decoder
from tests.tokenizer_cache import tokenizer_cache  # noqa: F401

SYSTEM = {"role": "system", "content": "Answer in SQL."}
CHATS = [
    [("user", "How many orders?"), ("assistant", "SELECT COUNT(*) FROM orders;")],
    [
        ("system", "Be brief."),
        ("user", "Hi"),
        ("assistant", "Yes?"),
        ("user", "Tea?"),
        ("assistant", "茶 🍵"),
    ],
]
CHATS = [[{"role": role, "content": text} for role, text in chat] for chat in CHATS]


def connection_to(local):
    server = Connection("http://roundhouse")
    server.http = local.openai._client
    server.http.headers.update(local.openai.auth_headers)
    return server


@torch.no_grad()
def reference_loss(model, tokenizer, chats):
    """The loss of one padded batch, in which only each answer and its end-of-turn token have labels."""
    texts = [
        tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True, tokenize=False) for chat in chats
    ]
    answers = [chat[-1]["content"] + tokenizer.eos_token for chat in chats]
    wholes = [text + answer for text, answer in zip(texts, answers, strict=True)]
    batch = tokenizer(wholes, padding=True, padding_side="right", return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, text in zip(labels, texts, strict=True):
        row[: len(tokenizer.encode(text))] = -100
    return model(**batch, labels=labels).loss.item()


def test_the_loss_is_that_of_transformers_and_peft_under_the_adapters_system_prompt(tmp_path):
    base = save_decoder(tmp_path / "base")
    adapter = save_adapter(tmp_path / "sql", base)
    examples = [ChatExample(line, chat[:-1], chat[-1]) for line, chat in enumerate(CHATS)]
    with LocalClient(
        base, {"sql": {"source": adapter, "system_prompt": SYSTEM["content"]}}, arithmetic="exact"
    ) as local:
        local.openai.put("/aliases/canary", body={"targets": {"sql": 1}}, cast_to=object)
        server = connection_to(local)
        clients = [
            ModelClient(server, name, {"max_tokens": 2}, retries=0) for name in ("base", "sql", "canary")
        ]
        losses = [summary.loss for summary in summarize(run_examples(clients, examples))]

    tokenizer, model = AutoTokenizer.from_pretrained(base), AutoModelForCausalLM.from_pretrained(base)
    of_base = reference_loss(model, tokenizer, CHATS)
    tuned = PeftModel.from_pretrained(model, adapter)
    of_adapter = reference_loss(tuned, tokenizer, [[SYSTEM, *CHATS[0]], CHATS[1]])
    assert losses == pytest.approx([of_base, of_adapter, of_adapter], abs=1e-4)


TOOL_TEMPLATE = """{% for tool in tools or [] %}{{ tool | tojson }}
{% endfor %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content or '' }}{% for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.mark.parametrize("length", [2, 4])
def test_the_loss_of_a_sharegpt_row_with_tools_is_that_of_transformers(tmp_path, length):
    base = save_decoder(tmp_path / "base")
    (base / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    tool = {"name": "weather", "description": "The weather.", "parameters": {"type": "object"}}
    call = {"name": "weather", "arguments": {"city": "Tromsø"}}
    turns = {"human": "Cold?", "function_call": json.dumps(call), "observation": '{"t": 3}', "gpt": "Yes."}
    row = {"conversations": [{"from": role, "value": text} for role, text in turns.items()][:length]}
    (path := tmp_path / "a.json").write_text(json.dumps([row | {"tools": json.dumps([tool])}]))
    with LocalClient(base, arithmetic="exact") as local:
        server = connection_to(local)
        client = ModelClient(server, "base", {"max_tokens": 2}, retries=0)
        [summary] = summarize(run_examples([client], read_dataset(path)))

    chat = [
        {"role": "user", "content": "Cold?"},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": '{"t": 3}'},
        {"role": "assistant", "content": "Yes."},
    ][:length]
    tools = [{"type": "function", "function": tool}]
    render = partial(
        AutoTokenizer.from_pretrained(base).apply_chat_template, tools=tools, return_tensors="pt"
    )
    labels = (ids := render(chat).input_ids).clone()
    labels[:, : render(chat[:-1], add_generation_prompt=True).input_ids.shape[1]] = -100
    wanted = AutoModelForCausalLM.from_pretrained(base)(ids, labels=labels).loss.item()
    assert summary.loss == pytest.approx(wanted, abs=1e-4)
