"""Converts a GGUF model into a folder with a transformers config and tokenizer.

Float tensors are copied into `model.safetensors`. Quantised ones stay where they are: the folder gets a link
to each GGUF file, and an index.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import LlamaFileType, TokenType
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig

from app.sources.gguf_config import model_config
from app.sources.gguf_header import ROPE_TENSORS, GgufHeader
from app.sources.gguf_tensors import GgufMatrix, transformers_tensors, undo_rope_order
from app.sources.gguf_tokenizer import model_tokenizer
from app.sources.resolve import GGUF_INDEX

# A model of these types, which transformers may have to run, is checked against transformers' own modules.
_NAMED_BY_TRANSFORMERS = ("gemma2", "gemma3_text", "gpt2", "llama", "phi3", "qwen2", "qwen3")
# The one dtype of a file without quantised tensors. It is float16 for any other type of file.
_DTYPES = {LlamaFileType.ALL_F32: torch.float32, LlamaFileType.MOSTLY_BF16: torch.bfloat16}
# A file often names only the end-of-text token, though its model ends a turn with one of these.
_END_OF_TURN_TOKENS = (
    "<end_of_turn>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<turn|>",
    "<|tool_response>",
)
_HARMONY_END_TOKENS = ("<|return|>", "<|call|>")  # in gpt-oss, `<|end|>` ends only one message of a turn


def convert(files: list[Path], folder: Path) -> None:
    """Convert a model, which may be split over several files."""
    header = GgufHeader(*files)
    config = model_config(header)
    matrices = {
        tensor.name: GgufMatrix.of(tensor, _link_name(number))
        for number, file in enumerate(files)
        for tensor in gguf.GGUFReader(file).tensors
        if tensor.name not in ROPE_TENSORS
    }
    is_plain = config.model_type in _NAMED_BY_TRANSFORMERS
    tensors = dict(
        _plain_tensors(matrices, header, config) if is_plain else transformers_tensors(matrices, config)
    )
    floats = {name: each.contiguous() for name, each in tensors.items() if isinstance(each, torch.Tensor)}
    index = {name: each.index_entry() for name, each in tensors.items() if isinstance(each, GgufMatrix)}

    if index:
        config.quantization_config = {"quant_method": "gguf"}
    elif is_plain:
        dtype = _DTYPES.get(header.metadata.get("general.file_type", -1), torch.float16)
        floats = {name: tensor.to(dtype) for name, tensor in floats.items()}
    config.save_pretrained(folder)
    GenerationConfig(eos_token_id=_eos_token_ids(header) or None).save_pretrained(folder)
    model_tokenizer(header).save_pretrained(folder)
    save_file(floats, folder / "model.safetensors", {"format": "pt"})
    if index:
        (folder / GGUF_INDEX).write_text(json.dumps(index))
        for number, file in enumerate(files):
            (folder / _link_name(number)).symlink_to(file.resolve())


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


def _plain_tensors(
    matrices: dict[str, GgufMatrix], header: GgufHeader, config: PreTrainedConfig
) -> Iterator[tuple[str, GgufMatrix | torch.Tensor]]:
    """Do `transformers_tensors` for a model whose every tensor is one parameter of transformers'."""
    names = _transformers_names(header, config)
    for name, matrix in matrices.items():
        matrix = undo_rope_order(name, matrix, config)
        if matrix.is_quantized:
            yield names[name], matrix
            continue
        values = matrix.floats().squeeze(1)
        if config.model_type.startswith("gemma") and name.endswith("norm.weight"):
            values = values.float() - 1
        yield (
            names[name],
            values.T
            if config.model_type == "gpt2" and name.startswith("blk.") and values.ndim == 2
            else values,
        )


def _eos_token_ids(header: GgufHeader) -> list[int]:
    declared = [header.tokenizer(f"{end}_token_id") for end in ("eos", "eot", "eom")]
    types = header.tokenizer("token_type") or []
    is_harmony = set(_HARMONY_END_TOKENS) <= set(header.tokenizer("tokens"))
    end_of_turn = [
        index
        for index, (token, kind) in enumerate(zip(header.tokenizer("tokens"), types, strict=False))
        if token in (_HARMONY_END_TOKENS if is_harmony else _END_OF_TURN_TOKENS) and kind != TokenType.NORMAL
    ]
    return sorted({token for token in declared + end_of_turn if token is not None})
