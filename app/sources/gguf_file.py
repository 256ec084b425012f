"""Converts a GGUF model into a folder with a transformers config and tokenizer.

Float tensors are copied into `model.safetensors`. Quantised ones stay where they are: the folder gets a link
to each GGUF file, and an index.
"""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, LlamaFileType, ReaderTensor, TokenType
from numpy.typing import NDArray
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig

from app.sources.gguf_config import ROPE_TENSORS, GgufHeader, model_config
from app.sources.gguf_tokenizer import model_tokenizer

INDEX = "gguf_index.json"

_FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
# The one dtype of a file without quantised tensors. It is float16 for any other type of file.
_DTYPES = {LlamaFileType.ALL_F32: torch.float32, LlamaFileType.MOSTLY_BF16: torch.bfloat16}
# A file often names only the end-of-text token, though its model ends a turn with one of these.
_END_OF_TURN_TOKENS = ("<end_of_turn>", "<|end|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>")


def convert(files: list[Path], folder: Path) -> None:
    """Convert a model, which may be split over several files."""
    header = GgufHeader(*files)
    config = model_config(header)
    names, floats, index = _transformers_names(header, config), {}, {}
    for number, file in enumerate(files):
        for tensor in gguf.GGUFReader(file).tensors:
            if tensor.name in ROPE_TENSORS:
                continue
            name, heads = names[tensor.name], _interleaved_heads(tensor.name, config)
            if tensor.tensor_type in _FLOAT_TYPES:
                floats[name] = _read_floats(tensor, heads, config)
            else:
                index[name] = _index_entry(tensor, _link_name(number), heads)

    if index:
        config.quantization_config = {"quant_method": "gguf"}
    else:
        dtype = _DTYPES.get(header.metadata.get("general.file_type", -1), torch.float16)
        floats = {name: tensor.to(dtype) for name, tensor in floats.items()}
    config.save_pretrained(folder)
    GenerationConfig(eos_token_id=_eos_token_ids(header) or None).save_pretrained(folder)
    model_tokenizer(header).save_pretrained(folder)
    save_file(floats, folder / "model.safetensors", {"format": "pt"})
    if index:
        (folder / INDEX).write_text(json.dumps(index))
        for number, file in enumerate(files):
            (folder / _link_name(number)).symlink_to(file.resolve())


def unpermuted_rows(count: int, heads: int) -> NDArray[np.int64]:
    """Return the order that undoes llama.cpp's: its RoPE rotates neighbours, and transformers' halves."""
    return np.arange(count).reshape(heads, -1, 2).swapaxes(1, 2).flatten()


def _link_name(number: int) -> str:
    return f"part-{number:05}.gguf"


def _transformers_names(header: GgufHeader, config: PreTrainedConfig) -> dict[str, str]:
    """Return the name of the model's parameter for each of the file's tensors."""
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config)
    name_map = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[header.architecture.upper()], config.num_hidden_layers
    )
    names = {
        name_map.get_name(name, (".weight", ".bias")) or name: name for name, _ in model.named_parameters()
    }
    if missing := names.keys() - header.tensors:
        raise ValueError(f"it lacks the tensor {min(names[name] for name in missing)}")
    if unused := header.tensors - ROPE_TENSORS - names.keys():
        raise ValueError(f"{len(unused)} of its tensors would go unused")
    return names


def _interleaved_heads(name: str, config: PreTrainedConfig) -> int:
    if config.model_type != "llama":
        return 0
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    return int(heads.get(name.split(".")[-2], 0))


def _read_floats(tensor: ReaderTensor, heads: int, config: PreTrainedConfig) -> torch.Tensor:
    """Read a tensor, and undo what llama.cpp's converter did to it."""
    values = torch.from_numpy(np.array(tensor.data)).view(_FLOAT_TYPES[tensor.tensor_type])
    if heads:
        return values[unpermuted_rows(len(values), heads)]
    if config.model_type.startswith("gemma") and tensor.name.endswith("norm.weight"):
        return values.float() - 1
    if config.model_type == "gpt2" and tensor.name.startswith("blk.") and values.ndim == 2:
        return values.T.contiguous()
    return values


def _index_entry(tensor: ReaderTensor, file: str, heads: int) -> dict[str, Any]:
    place = {"file": file, "offset": int(tensor.data_offset), "nbytes": int(tensor.n_bytes)}
    shape = tensor.shape[::-1].tolist()
    return place | {"type": tensor.tensor_type.name, "shape": shape, "interleaved_heads": heads}


def _eos_token_ids(header: GgufHeader) -> list[int]:
    declared = [header.tokenizer(f"{end}_token_id") for end in ("eos", "eot", "eom")]
    types = header.tokenizer("token_type") or []
    end_of_turn = [
        index
        for index, (token, kind) in enumerate(zip(header.tokenizer("tokens"), types, strict=False))
        if token in _END_OF_TURN_TOKENS and kind != TokenType.NORMAL
    ]
    return sorted({token for token in declared + end_of_turn if token is not None})
