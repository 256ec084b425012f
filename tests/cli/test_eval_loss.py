"""The loss that `roundhouse eval` reports, against transformers and PEFT."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from app.cli.connection import Connection
from app.cli.evaluation.client import ModelClient
from app.cli.evaluation.dataset import Example
from app.cli.evaluation.metrics import summarize
from app.cli.evaluation.runner import run_examples
from app.client import LocalClient
from tests.checkpoints import save_adapter, save_decoder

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
    examples = [Example(line, chat[:-1], chat[-1]) for line, chat in enumerate(CHATS)]
    with LocalClient(
        base, {"sql": {"source": adapter, "system_prompt": SYSTEM["content"]}}, arithmetic="exact"
    ) as local:
        local.openai.put("/aliases/canary", body={"targets": {"sql": 1}}, cast_to=object)
        server = Connection("http://roundhouse")
        server.openai = local.openai
        clients = [
            ModelClient(server, name, {"max_tokens": 2}, retries=0) for name in ("base", "sql", "canary")
        ]
        losses = [summary.loss for summary in summarize(run_examples(clients, examples))]

    tokenizer, model = AutoTokenizer.from_pretrained(base), AutoModelForCausalLM.from_pretrained(base)
    of_base = reference_loss(model, tokenizer, CHATS)
    tuned = PeftModel.from_pretrained(model, adapter)
    of_adapter = reference_loss(tuned, tokenizer, [[SYSTEM, *CHATS[0]], CHATS[1]])
    assert losses == pytest.approx([of_base, of_adapter, of_adapter], abs=1e-4)
