"""Unpacking a GGUF file into an ordinary folder. transformers dequantises it."""

from pathlib import Path
from typing import Any

import torch
from gguf import LlamaFileType, TokenType
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig
from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

from app.sources.gguf_config import ROPE_TENSORS, Header, model_config
from app.sources.gguf_tokenizer import model_tokenizer

# Any other file goes to float16, whose rounding is far finer than that of its quantisation.
_DTYPES = {LlamaFileType.ALL_F32: torch.float32, LlamaFileType.MOSTLY_BF16: torch.bfloat16}
# A file often names only the token that ends a text, though its model ends a turn with one of these.
_TURN_ENDS = ("<end_of_turn>", "<|end|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>")


def unpack(file: Path, folder: Path) -> None:
    header = Header(file)
    config = model_config(header)
    config.save_pretrained(folder)
    GenerationConfig(eos_token_id=_end_tokens(header) or None).save_pretrained(folder)
    model_tokenizer(header).save_pretrained(folder)
    save_file(_dequantise(header, config), folder / "model.safetensors", {"format": "pt"})


def _dequantise(header: Header, config: PreTrainedConfig) -> dict[str, torch.Tensor]:
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config)
    dtype = _DTYPES.get(header.metadata.get("general.file_type", -1), torch.float16)
    tensors = load_gguf_checkpoint(header.file, True, model_to_load=model, torch_dtype=dtype)["tensors"]
    if missing := dict(model.named_parameters()).keys() - tensors.keys():
        raise ValueError(f"it lacks the tensor {min(missing)}")
    if unused := len(header.tensors - ROPE_TENSORS) - len(tensors):
        raise ValueError(f"{unused} of its tensors would go unused")
    return {name: tensor.to(dtype).contiguous() for name, tensor in tensors.items()}


def _end_tokens(header: Header) -> list[int]:
    named = [header.vocabulary(f"{end}_token_id") for end in ("eos", "eot", "eom")]
    types = header.vocabulary("token_type") or []
    spelt = [
        index
        for index, (token, kind) in enumerate(zip(header.vocabulary("tokens"), types, strict=False))
        if token in _TURN_ENDS and kind != TokenType.NORMAL
    ]
    return sorted({token for token in named + spelt if token is not None})
