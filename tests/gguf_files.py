"""Writing a small model as a GGUF file, in llama.cpp's conventions."""

import gguf
import numpy as np
from safetensors.numpy import load_file
from transformers import AutoConfig
from transformers.convert_slow_tokenizer import bytes_to_unicode

TEMPLATE = "{% for message in messages %}{{ bos_token + message.content }}<|im_end|>{% endfor %}"
CONTROL = ["<s>", "</s>", "<|im_end|>"]
VOCABULARY = [*CONTROL, *bytes_to_unicode().values(), "hi", *(f"unused{n}" for n in range(41))]


def save_gguf(
    path,
    folder,
    architecture,
    metadata=None,
    extra=None,
    quantised=False,
    control=CONTROL,
    pre=None,
    split_max_tensors=0,
):
    """`metadata` goes under the architecture's name, except for keys that start with a slash.

    `extra` adds tensors. In either, None drops an entry.
    """
    config, writer = (
        AutoConfig.from_pretrained(folder),
        gguf.GGUFWriter(path, architecture, split_max_tensors=split_max_tensors),
    )
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if quantised else gguf.LlamaFileType.ALL_F32)
    for key, value in (_shape(config) | _tokenizer(control, pre) | (metadata or {})).items():
        name = key[1:] if key.startswith("/") else f"{architecture}.{key}"
        if type(value) is int:
            writer.add_uint32(name, value)
        elif value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (_tensors(folder, config, architecture) | (extra or {})).items():
        if tensor is not None and quantised and tensor.ndim == 2:
            q8 = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(tensor, q8), raw_dtype=q8)
        elif tensor is not None:
            writer.add_tensor(name, np.ascontiguousarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _shape(config):
    shape = {
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
    }
    if config.model_type == "gpt2":
        return shape | {"feed_forward_length": 4 * config.n_embd, "attention.layer_norm_epsilon": 1e-5}
    return shape | {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }


def _tokenizer(control, pre):
    fields = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*control, *VOCABULARY[len(control) :]],
        "token_type": [
            int(gguf.TokenType["CONTROL" if each in CONTROL else "NORMAL"]) for each in VOCABULARY
        ],
        "merges": ["h i"],
        "bos_token_id": 0,
        "eos_token_id": 1,
        "add_bos_token": True,
    }
    return {f"/tokenizer.ggml.{key}": value for key, value in fields.items()} | {
        "/tokenizer.chat_template": TEMPLATE
    }


def _tensors(folder, config, architecture):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            halves = tensor.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)  # it rotates neighbours, not halves
        elif architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = tensor + 1
        elif architecture == "gpt2" and ".c_" in name:
            tensor = tensor.T
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = tensor
    return tensors
