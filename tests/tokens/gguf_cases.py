"""Small GGUF files with random tokenizer and sampling settings, and llama-server's view of each.

Run `python -m tests.tokens.gguf_cases LLAMA_SERVER` to record that view in `llama_server.json`.
"""

import json
import random
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from gguf import TokenType

from tests.checkpoints import save_weights
from tests.gguf_files import VOCABULARY, save_gguf
from tests.servers import eventually, free_port

RECORDING = Path(__file__).with_name("llama_server.json")
SEEDS = range(40)
SIZE, NUM_MARKERS = len(VOCABULARY), 12  # the markers follow the three tokens that every file has
ALWAYS = ["<unk>", "<s>", "<|stop|>"]
MARKERS = [
    *(
        "<|endoftext|>",
        "<|end_of_text|>",
        "</s>",
        "<eos>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<end_of_turn>",
        "<turn|>",
    ),
    *(
        "<|end|>",
        "<|return|>",
        "<|call|>",
        "<|tool_response>",
        "<EOT>",
        "<|fim_pad|>",
        "<|file_sep|>",
        "<reponame>",
    ),
    *("<brand>", "<|user|>", "<sep>"),
]
INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}END{% endfor %}<|im_start|>"
TEXTS = ["hi", " hi 1234 x+=1", "<s>hi", "a<brand> b <|endoftext|>c</s><sep>"]
CHAT = [{"role": "user", "content": "hi <brand>"}]
TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
SAMPLING = {"temp": 0.25, "top_k": 3, "top_p": 0.5, "min_p": 0.125, "penalty_repeat": 1.5}


def save_model(folder):
    return save_weights(folder, vocab_size=SIZE, hidden_size=64, num_attention_heads=4, head_dim=16)


def metadata(seed):
    draw = random.Random(seed)

    def maybe(*values):
        return draw.choice([None, *values])

    markers = ["<|im_start|>", "<|im_end|>", *draw.sample(MARKERS, NUM_MARKERS - 5)]
    markers += draw.choice([INFILL, ["<a>", "<b>", "<c>"]])
    kinds = [TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.NORMAL]
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 3, *(draw.choice(kinds) for _ in markers[1:])]
    if draw.random() < 0.3:
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "h", "i", "hi", "\u2581hi"]
        types += [TokenType.BYTE] * 256
        own = {"model": "llama", "merges": None, "scores": [-float(index) for index in range(SIZE)]}
        own |= {"add_space_prefix": maybe(True, False), "bos_token_id": maybe(1), "eos_token_id": maybe(2)}
    else:
        pieces = [*VOCABULARY[3:260], "12", "+="]
        own = {"pre": maybe("gpt-2", "llama-bpe", "smollm", "qwen2", "tekken", "lfm2")}
        own |= {"merges": ["h i", "1 2", "+ ="], "bos_token_id": 1, "eos_token_id": 2}
    tokens = [*ALWAYS, *markers, *pieces]
    fields = own | {
        "tokens": tokens + [f"spare{index}" for index in range(SIZE - len(tokens))],
        "token_type": [*map(int, types), *[int(TokenType.NORMAL)] * (SIZE - len(types))],
        "add_bos_token": maybe(True, False),
        "add_eos_token": maybe(None, None, False, True),
        "eot_token_id": maybe(None, 5),
        "suppress_tokens": maybe([20, 21]),
    }
    turns = TURNS.replace("END", draw.choice(["<|im_end|>", "{{ eos_token }}"]))
    template = draw.choice(["", "{{ bos_token }}", "<s>"]) + turns
    return {
        **{f"/tokenizer.ggml.{key}": value for key, value in fields.items()},
        **{f"/general.sampling.{key}": maybe(value) for key, value in SAMPLING.items()},
        "/tokenizer.chat_template": maybe("chatml", *[template] * 5),
        "/tokenizer.chat_template.tool_use": maybe(
            "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}<tool_call>" + turns
        ),
    }


def save_case(path, model, seed):
    return save_gguf(path, model, "llama", metadata(seed))


@contextmanager
def llama_server(program, file):
    port = free_port()
    command = [program, "-m", file, "--port", str(port), "-t", "1", "-c", "512", "-np", "1", "--no-warmup"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:

                def is_ready():
                    with suppress(httpx.TransportError):
                        return client.get("/health").is_success

                eventually(is_ready)
                yield client
        finally:
            process.terminate()


def observe(client, has_tool_template):
    def post(path, **body):
        return client.post(path, json=body).raise_for_status().json()

    def tokenize(text):
        return post("/tokenize", content=text, add_special=True)["tokens"]

    def chat(**fields):
        tokens = tokenize(post("/apply-template", messages=CHAT, **fields)["prompt"])
        counted = post("/v1/chat/completions", messages=CHAT, max_tokens=0, **fields)["usage"]
        assert counted["prompt_tokens"] == len(tokens)
        return tokens

    def ends(token):
        reply = post("/completion", prompt=[30], n_predict=2, temperature=0, logit_bias=[[token, 1000]])
        return reply["stop_type"] == "eos"

    defaults = client.get("/props").json()["default_generation_settings"]["params"]
    return {
        "texts": list(map(tokenize, TEXTS)),
        "chat": chat(),
        "tools": chat(tools=[{"type": "function", "function": TOOL}]) if has_tool_template else None,
        "ends": list(filter(ends, range(len(ALWAYS) + NUM_MARKERS))),
        "sampling": [defaults[key] for key in ("temperature", "top_k", "top_p", "min_p", "repeat_penalty")],
    }


def main(program):
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(Path(scratch))
        for seed in SEEDS:
            with llama_server(program, save_case(model / "m.gguf", model, seed)) as client:
                has_tool_template = metadata(seed)["/tokenizer.chat_template.tool_use"]
                lines.append(json.dumps(observe(client, has_tool_template), separators=(",", ":")))
    RECORDING.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main(sys.argv[1])
