"""Small random models and adapters, saved by transformers and PEFT as real ones are."""

import tempfile
from functools import cache
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# No size is a multiple of a vector width, so that every kernel meets a ragged edge.
SHAPE = {
    "hidden_size": 72,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "sliding_window": None,
}


def save_decoder(folder, architecture="llama", dtype=torch.float32, seed=0, **overrides):
    """A random decoder with SmolLM2's tokenizer and chat template."""
    save_weights(folder, architecture, dtype, seed, **{"vocab_size": _tokenizer_files()[0]} | overrides)
    return add_tokenizer(folder)


def add_tokenizer(folder):
    """Save SmolLM2's tokenizer and chat template in a model's folder."""
    for name, content in _tokenizer_files()[1].items():
        Path(folder, name).write_bytes(content)
    return folder


@cache
def _tokenizer_files():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    with tempfile.TemporaryDirectory() as folder:
        return len(tokenizer), {
            Path(file).name: Path(file).read_bytes() for file in tokenizer.save_pretrained(folder)
        }


def save_weights(folder, architecture="llama", dtype=torch.float32, seed=0, **overrides):
    """A random decoder without a tokenizer."""
    tokens = {"bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **SHAPE | tokens | overrides))
    buffers = [each for name, each in model.named_buffers() if name.endswith(("_bias", "_scalar"))]
    for vector in [
        p for name, p in model.named_parameters() if p.ndim == 1 or name.endswith("_bias")
    ] + buffers:
        vector.data += 0.2 * torch.randn_like(vector)  # biases of 0 and norms of 1 would hide mistakes
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):
            table.copy_(torch.rand(len(table), model.config.n_routed_experts).topk(table.shape[1]).indices)
    model.to(dtype).save_pretrained(folder)
    return folder


def save_adapter(folder, base, seed=0, vocab_size=None, saving=None, **options):
    """A random adapter that is strong enough to change the text. `saving` is for `save_pretrained`."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if model.config.model_type == "deepseek_v4":  # PEFT can run LoRA on this module only as on a parameter
        options = {"exclude_modules": ["o_a_proj"]} | options
    config = LoraConfig(**{"r": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.1)
        elif weight.requires_grad and "lora_A" not in name:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, **saving or {})
    return folder
