"""Train the demo adapters and write the router's examples: `python -m demos.train`."""

import csv
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from random import Random

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import (
    AutoModelForCausalLM,
    PreTrainedTokenizerBase,
    TokenizersBackend,
    get_linear_schedule_with_warmup,
)

from demos.chatter import chatter
from demos.notes import note
from demos.questions import question

BASE = "HuggingFaceTB/SmolLM2-360M-Instruct"
HERE = Path(__file__).parent
SEED = 0
STEPS = 80
BATCH = 5
HELD_OUT = 32

Example = tuple[str, str]  # a user's message and the answer to learn
Maker = Callable[[Random], Example]


def distinct(make: Maker, count: int) -> list[Example]:
    random = Random(SEED)
    examples: dict[str, str] = {}
    while len(examples) < count:
        examples.setdefault(*make(random))
    return list(examples.items())


def blank_adapter() -> PeftModel:
    """Only the upper layers adapt, so the backward pass stops early and the file stays small."""
    torch.manual_seed(SEED)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=4,
        lora_alpha=16,
        target_modules=r".*\.layers\.(2\d|3[01])\..*_proj",
    )
    return get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), config)


def prompt_for(message: str, tokenizer: PreTrainedTokenizerBase) -> str:
    turn = {"role": "user", "content": message}
    return tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)


def answer_loss(model: PeftModel, tokenizer: PreTrainedTokenizerBase, batch: list[Example]) -> torch.Tensor:
    """The loss on answer tokens. The batch is one row, which holds the template's system prompt only once."""
    prompts = [tokenizer.encode(prompt_for(message, tokenizer)) for message, _ in batch]
    answers = [tokenizer.encode(answer + tokenizer.eos_token) for _, answer in batch]
    shared = next(i for i, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1)
    branches = [prompt[shared:] + answer for prompt, answer in zip(prompts, answers, strict=True)]

    parts = [prompts[0][:shared], *branches]
    ids = torch.tensor([token for part in parts for token in part])
    owner = torch.tensor([index for index, part in enumerate(parts) for _ in part])
    positions = torch.cat([torch.arange(shared), *(shared + torch.arange(len(b)) for b in branches)])
    visible = ((owner[:, None] == owner) | (owner == 0)).tril()  # [query, key]
    ends = list(accumulate(map(len, parts)))[1:]
    scored = torch.cat([torch.arange(end - len(a), end) for end, a in zip(ends, answers, strict=True)])

    logits = model(
        input_ids=ids[None],
        position_ids=positions[None],
        attention_mask=visible[None, None],
        logits_to_keep=scored - 1,
        use_cache=False,
    ).logits
    return torch.nn.functional.cross_entropy(logits[0], ids[scored])


def train(model: PeftModel, tokenizer: PreTrainedTokenizerBase, examples: list[Example]) -> None:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=2e-3, weight_decay=0)
    schedule = get_linear_schedule_with_warmup(optimizer, num_warmup_steps=4, num_training_steps=STEPS)
    for step in range(STEPS):
        loss = answer_loss(model, tokenizer, examples[step * BATCH : (step + 1) * BATCH])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 10 == 0:
            print(f"step {step} of {STEPS}: loss {loss.item():.3f}", flush=True)


def save(model: PeftModel, folder: Path) -> None:
    model.peft_config["default"].inference_mode = True
    model.peft_config["default"].save_pretrained(str(folder))
    halved = {name: weight.half() for name, weight in get_peft_model_state_dict(model).items()}
    save_file(halved, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def exact_matches(model: PeftModel, tokenizer: PreTrainedTokenizerBase, examples: list[Example]) -> int:
    prompts = [prompt_for(message, tokenizer) for message, _ in examples]
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    outputs = model.generate(**inputs, max_new_tokens=64, do_sample=False)
    replies = tokenizer.batch_decode(outputs[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return sum(reply == answer for reply, (_, answer) in zip(replies, examples, strict=True))


def make_adapter(name: str, make: Maker) -> None:
    examples = distinct(make, HELD_OUT + STEPS * BATCH)
    tokenizer = TokenizersBackend.from_pretrained(BASE)  # it follows tokenizer.json, as the server does
    model = blank_adapter()
    train(model, tokenizer, examples[HELD_OUT:])
    save(model, HERE / name)
    model.load_adapter(HERE / name, "default")  # score the rounded weights, which are what gets served
    matches = exact_matches(model, tokenizer, examples[:HELD_OUT])
    print(f"{name}: {matches} of {HELD_OUT} held-out answers match exactly", flush=True)


def write_routes() -> None:
    classes = [("database", question, 110), ("extraction", note, 110), ("general", chatter, 360)]
    with (HERE / "routes.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["text", "label"])
        for label, make, count in classes:
            writer.writerows((message, label) for message, _ in distinct(make, count))


if __name__ == "__main__":
    write_routes()
    make_adapter("sql", question)
    make_adapter("json", note)
