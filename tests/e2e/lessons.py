"""Teaches a tiny random model, through an adapter, to think, call a tool and use its result."""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from app.messages import ChatPrompt, TextPrompt, Tool
from app.text.loading import TokenizerLoader

SCHEMA = {"properties": {"city": {"type": "string"}}, "required": ["city"], "type": "object"}
WEATHER = Tool("weather", "The weather in a city.", SCHEMA)
QUESTION = {"role": "user", "content": "Oslo or Lima?"}
THOUGHT, CITIES, ANSWER = "I need both.", {"Oslo": "snow", "Lima": "sun"}, "Go to Lima."


def _lessons():
    calls = [{"id": city, "function": {"name": "weather", "arguments": {"city": city}}} for city in CITIES]
    results = [{"role": "tool", "tool_call_id": city, "content": sky} for city, sky in CITIES.items()]
    written = [
        f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{c}"}}}}\n</tool_call>' for c in CITIES
    ]
    yield [QUESTION], f"<think>\n{THOUGHT}\n</think>\n\n" + "\n".join(written)
    yield [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results], ANSWER


def teach(folder, base):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tokenizer = TokenizerLoader(Path(base), model.config.vocab_size).base
    model = get_peft_model(model, LoraConfig(r=32, lora_alpha=64, target_modules="all-linear"))
    examples = [
        (
            tokenizer.encode(ChatPrompt(turns, tools=(WEATHER,))),
            tokenizer.encode(TextPrompt(reply + "<|im_end|>")),
        )
        for turns, reply in _lessons()
    ]
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=5e-3)
    for _ in range(300):
        margin = torch.inf
        for prompt, reply in examples:
            logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
            losses = torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none")
            losses.sum().backward()
            margin = min(margin, logits[range(len(reply)), reply].sub(logits.topk(2).values[:, 1]).min())
        if margin > 0.5:  # every token is the likeliest, by more than any rounding
            model.save_pretrained(folder)
            return folder
        optimizer.step()
        optimizer.zero_grad()
    raise AssertionError("the adapter did not learn its lessons")
