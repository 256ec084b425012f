"""Converts a GGUF file into a transformers checkpoint. transformers dequantises the weights."""

from pathlib import Path
from typing import Any

import torch
from gguf import LlamaFileType, TokenType
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig
from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

from app.sources.gguf_config import ROPE_TENSORS, GgufHeader, model_config
from app.sources.gguf_tokenizer import model_tokenizer

# Any other file goes to float16, whose rounding is far finer than that of its quantisation.
_DTYPES = {LlamaFileType.ALL_F32: torch.float32, LlamaFileType.MOSTLY_BF16: torch.bfloat16}
# A file often names only the end-of-text token, though its model ends a turn with one of these.
_END_OF_TURN_TOKENS = ("<end_of_turn>", "<|end|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>")


def convert(file: Path, folder: Path) -> None:
    header = GgufHeader(file)
    config = model_config(header)
    config.save_pretrained(folder)
    GenerationConfig(eos_token_id=_eos_token_ids(header) or None).save_pretrained(folder)
    model_tokenizer(header).save_pretrained(folder)
    save_file(_dequantise(header, config), folder / "model.safetensors", {"format": "pt"})


def _dequantise(header: GgufHeader, config: PreTrainedConfig) -> dict[str, torch.Tensor]:
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config)
    dtype = _DTYPES.get(header.metadata.get("general.file_type", -1), torch.float16)
    tensors = load_gguf_checkpoint(header.file, True, model_to_load=model, torch_dtype=dtype)["tensors"]
    if missing := dict(model.named_parameters()).keys() - tensors.keys():
        raise ValueError(f"it lacks the tensor {min(missing)}")
    if unused := len(header.tensors - ROPE_TENSORS) - len(tensors):
        raise ValueError(f"{unused} of its tensors would go unused")
    return {name: tensor.to(dtype).contiguous() for name, tensor in tensors.items()}


def _eos_token_ids(header: GgufHeader) -> list[int]:
    declared = [header.tokenizer(f"{end}_token_id") for end in ("eos", "eot", "eom")]
    types = header.tokenizer("token_type") or []
    end_of_turn = [
        index
        for index, (token, kind) in enumerate(zip(header.tokenizer("tokens"), types, strict=False))
        if token in _END_OF_TURN_TOKENS and kind != TokenType.NORMAL
    ]
    return sorted({token for token in declared + end_of_turn if token is not None})
