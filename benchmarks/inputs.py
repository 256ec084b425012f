"""Seeded inputs: prompts that share no prefix, and adapters that share no weights."""

import random
import re
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer

from app.sources import cache_folder, fetch

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGEST = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
RANK = 16
Shape = tuple[int, int]


class Words:
    """Draws prompts in a model's tokens: passages of real text, or random whole words of one token each."""

    def __init__(self, model: str, seed: int | str) -> None:
        self._tokenizer, self._tokens, self._manual = _tokenized(model)
        self._random = random.Random(seed)

    def passage(self, count: int) -> list[int]:
        """Return a passage of Python's language reference, which every installation has."""
        start = self._random.randrange(len(self._manual) - count)
        return self._manual[start : start + count]

    def prose(self, count: int) -> str:
        return str(self._tokenizer.decode(self.passage(count)))

    def tokens(self, count: int) -> list[int]:
        return self._random.choices(self._tokens, k=count)

    def text(self, shortest: int, longest: int) -> str:
        return str(self._tokenizer.decode(self.tokens(self._random.randint(shortest, longest)))).strip()


@cache
def _tokenized(model: str) -> tuple[Any, list[int], list[int]]:
    """Return a model's tokenizer, its tokens that are whole words, and Python's reference in its tokens."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    words = [t for t in range(8000) if re.fullmatch("([a-z]+) \\1", tokenizer.decode([t, t]).strip())]
    # Several topics quote the same paragraphs, which prompt lookup would copy.
    paragraphs = dict.fromkeys(
        " ".join(each.split()) for text in topics.values() for each in text.split("\n\n")
    )
    return tokenizer, words, tokenizer.encode("\n".join(paragraphs), verbose=False)


def random_adapters(
    model: str, count: int, layers: int | None = None, rank: int = RANK, dora: bool = False
) -> dict[str, Path]:
    """Adapters in float16, by name, on all or the first `layers`. They are made once and kept."""
    with safe_open(fetch(model) / "model.safetensors", "pt") as file:
        names = [name for name in list(file.keys()) if name.endswith("_proj.weight")]
        names = [name for name in names if layers is None or int(name.split(".")[2]) < layers]
        shapes = {name.removesuffix(".weight"): file.get_slice(name).get_shape() for name in names}
    targets = sorted({name.rpartition(".")[2] for name in shapes})
    config = LoraConfig(
        r=rank, lora_alpha=rank, target_modules=targets, base_model_name_or_path=model, use_dora=dora
    )
    config.layers_to_transform = list(range(layers)) if layers else None

    matrices = {name: ((rank, inputs), (outputs, rank)) for name, (outputs, inputs) in shapes.items()}
    home = cache_folder("benchmarks") / model / f"layers-{layers}-rank-{rank}-dora-{dora}"
    return _save_random(home, count, config, matrices)


def random_expert_adapters(model: str, count: int) -> dict[str, Path]:
    """The same on the attention and the experts of a Granite MoE."""
    base = AutoConfig.from_pretrained(model)
    hidden, inner, rank = base.hidden_size, base.intermediate_size, RANK * base.num_local_experts
    kv_size = hidden // base.num_attention_heads * base.num_key_value_heads
    sizes = {"q_proj": hidden, "k_proj": kv_size, "v_proj": kv_size, "o_proj": hidden}
    layer = {f"self_attn.{name}": ((RANK, hidden), (size, RANK)) for name, size in sizes.items()}
    layer["block_sparse_moe.experts.base_layer"] = (rank, hidden), (2 * inner, rank)
    layer["block_sparse_moe.experts"] = (rank, inner), (hidden, rank)
    matrices = {
        f"model.layers.{i}.{name}": each
        for i in range(base.num_hidden_layers)
        for name, each in layer.items()
    }
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(
        r=RANK,
        lora_alpha=RANK,
        target_modules=list(sizes),
        target_parameters=stacks,
        base_model_name_or_path=model,
    )
    return _save_random(cache_folder("benchmarks") / model, count, config, matrices)


def _save_random(
    home: Path, count: int, config: LoraConfig, matrices: dict[str, tuple[Shape, Shape]]
) -> dict[str, Path]:
    folders = {f"lora{index}": home / f"lora{index}" for index in range(count)}
    for seed, folder in enumerate(folders.values()):
        if not (folder / "adapter_config.json").exists():
            torch.manual_seed(seed)
            tensors = {
                f"base_model.model.{name}.lora_{half}.weight": (torch.randn(shape) * 0.02).half()
                for name, shapes in matrices.items()
                for half, shape in zip("AB", shapes, strict=True)
            }
            for name, (_, (outputs, _)) in matrices.items() if config.use_dora else ():
                tensors[f"base_model.model.{name}.lora_magnitude_vector"] = torch.full((outputs,), 4.0).half()
            folder.mkdir(parents=True, exist_ok=True)
            save_file(tensors, folder / "adapter_model.safetensors")
            config.save_pretrained(str(folder))
    return folders
