"""Tiny random models whose files are the same, byte for byte, on any machine and with any library version.

The recorded state refers to these files by their hashes. Add models here, but never change one.
"""

import hashlib
import json
import math
import string
import struct

import numpy as np

VOCABULARY_SIZE, HIDDEN, LAYERS = 259, 32, 2
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
# Each projection of a decoder layer, as [outputs, inputs].
PROJECTIONS = {
    "self_attn.q_proj": (32, 32),
    "self_attn.k_proj": (16, 32),
    "self_attn.v_proj": (16, 32),
    "self_attn.o_proj": (32, 32),
    "mlp.gate_proj": (64, 32),
    "mlp.up_proj": (64, 32),
    "mlp.down_proj": (32, 64),
}


def save_all(folder):
    save_decoder(folder / "llama", "llama")
    save_decoder(folder / "mixtral", "mixtral", experts=4)
    save_encoder(folder / "bert")
    save_encoder(folder / "cross_encoder", scores=True)
    for name in ("adapters/one", "adapters/two", "adapters/three", "watched/found", "watched/hidden"):
        save_adapter(folder / name, seed=name)
    return folder


def save_decoder(folder, model_type, experts=0):
    config = {
        "model_type": model_type,
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": HIDDEN,
        "intermediate_size": 64,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    tensors = {
        "model.embed_tokens.weight": noise("embedding", VOCABULARY_SIZE, HIDDEN),
        "model.norm.weight": 1 + noise("norm", HIDDEN) / 4,
        "lm_head.weight": noise("head", VOCABULARY_SIZE, HIDDEN),
    }
    # Letters are made likelier than other bytes, so that a recorded text can be read.
    tensors["lm_head.weight"][[token not in string.ascii_letters + "Ġ" for token in _tokens()]] /= 2
    for layer in range(LAYERS):
        for part, shape in PROJECTIONS.items():
            name = f"model.layers.{layer}.{part}.weight"
            tensors[name] = noise(name, *shape) / 2
        for part in ("input_layernorm", "post_attention_layernorm"):
            name = f"model.layers.{layer}.{part}.weight"
            tensors[name] = 1 + noise(name, HIDDEN) / 4
    if experts:
        config |= {"num_local_experts": experts, "num_experts_per_tok": 2}
        tensors = {name: tensor for name, tensor in tensors.items() if ".mlp." not in name}
        for block in (f"model.layers.{layer}.block_sparse_moe" for layer in range(LAYERS)):
            shapes = {f"{block}.gate": (experts, HIDDEN)} | {
                f"{block}.experts.{expert}.{part}": shape
                for expert in range(experts)
                for part, shape in {"w1": (64, 32), "w3": (64, 32), "w2": (32, 64)}.items()
            }
            tensors |= {f"{name}.weight": noise(name, *shape) / 2 for name, shape in shapes.items()}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": token, **flags} for index, token in enumerate(CONTROL)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(_tokens())}, "merges": []},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": CONTROL[2]}
    _write_json(folder / "config.json", config)
    _write_json(folder / "tokenizer.json", tokenizer)
    _write_json(folder / "tokenizer_config.json", settings | {"chat_template": TEMPLATE})
    _write_tensors(folder / "model.safetensors", tensors)


def save_adapter(folder, seed, rank=4):
    modules = [part.partition(".")[2] for part in PROJECTIONS]
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 8}
    tensors = {}
    for layer in range(LAYERS):
        for part, (outputs, inputs) in PROJECTIONS.items():
            name = f"base_model.model.model.layers.{layer}.{part}"
            tensors[f"{name}.lora_A.weight"] = noise(f"{seed} {name} A", rank, inputs) / 4
            tensors[f"{name}.lora_B.weight"] = noise(f"{seed} {name} B", outputs, rank) / 4
    _write_json(folder / "adapter_config.json", config | {"target_modules": modules})
    _write_tensors(folder / "adapter_model.safetensors", tensors)


def save_encoder(folder, scores=False, size=16):
    """A BERT with a token for each letter. A trained router holds a copy of its encoder, so it is small."""
    letters = string.ascii_lowercase
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters)]
    config = {
        "model_type": "bert",
        "architectures": ["BertModel"],
        "vocab_size": len(tokens),
        "hidden_size": size,
        "intermediate_size": size,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 64,
    }
    tables = {"word": len(tokens), "position": 64, "token_type": 2}
    tensors = {f"embeddings.{key}_embeddings.weight": noise(key, rows, size) for key, rows in tables.items()}
    attention = ("self.query", "self.key", "self.value", "output.dense")
    linear = [*(f"attention.{part}" for part in attention), "intermediate.dense", "output.dense"]
    for name in [*(f"encoder.layer.0.{part}" for part in linear), "pooler.dense"]:
        tensors |= {f"{name}.weight": noise(name, size, size) / 4, f"{name}.bias": noise(name, size) / 8}
    for name in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        tensors[f"{name}.LayerNorm.weight"] = 1 + noise(name, size) / 4
        tensors[f"{name}.LayerNorm.bias"] = noise(f"{name} bias", size) / 8
    if scores:
        config |= {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "score"}}
        tensors = {f"bert.{name}": tensor for name, tensor in tensors.items()}
        tensors |= {"classifier.weight": noise("score", 1, size), "classifier.bias": noise("score", 1)}
    _write_json(folder / "config.json", config)
    _write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})
    (folder / "vocab.txt").write_text("\n".join(tokens) + "\n")
    _write_tensors(folder / "model.safetensors", tensors)


def noise(seed, *shape):
    """Uniform numbers from -1 to 1. They come from a hash, as a library's random generator may change."""
    integers = np.frombuffer(hashlib.shake_256(seed.encode()).digest(2 * math.prod(shape)), "<i2")
    return integers.reshape(shape).astype(np.float32) / 2**15


def _tokens():
    """The control tokens, then each byte as GPT-2's tokenizer spells it."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    return [*CONTROL, *(chr(byte if byte in printable else next(others)) for byte in range(256))]


def _write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def _write_tensors(path, tensors):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, tensor in tensors.items():
        offsets = [len(data), len(data) + 4 * tensor.size]
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": offsets}
        data += tensor.astype("<f4").tobytes()
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    path.write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)
