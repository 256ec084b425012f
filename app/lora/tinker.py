"""Translates the names in an adapter from Tinker, whose own models differ from transformers', into PEFT's."""

import re
from typing import Any

import torch

from app.lora.layouts import Tensors
from app.models.interface import NamedModules

_HEAD = re.compile(r"(?<=^base_model\.model\.)(model\.)?(language_model\.)?unembed_tokens\b")
_ATTENTION = re.compile(r"(model\.layers\.\d+)\.attn\.")  # as it is called in gpt-oss
_SPLIT_QUERIES = ".in_proj_q.lora_A.weight"


def from_tinker(
    config: dict[str, Any], tensors: Tensors, modules: NamedModules
) -> tuple[dict[str, Any], Tensors]:
    """Return the config and the tensors as PEFT would have saved them. Another tool's stay as they are."""
    has_self_attn = any(".self_attn." in each.name for each in modules.projections)

    def rename(key: str) -> str:
        key = _HEAD.sub(modules.lm_head.name, key)
        return _ATTENTION.sub(r"\1.self_attn.", key) if has_self_attn else key

    renamed = {rename(key): tensor for key, tensor in tensors.items()}
    if len(renamed) < len(tensors):  # the extra ones are then refused as unused
        return config, tensors
    layers = [key.removesuffix(_SPLIT_QUERIES) for key in renamed if key.endswith(_SPLIT_QUERIES)]
    for layer in layers:
        _fuse_qkv(layer, renamed)
    if layers:
        alpha = config["lora_alpha"] * 3 ** (0.5 if config.get("use_rslora") else 1)
        config = config | {
            "rank_pattern": {"in_proj_qkv": 3 * config["r"]} | (config.get("rank_pattern") or {}),
            "alpha_pattern": {"in_proj_qkv": alpha} | (config.get("alpha_pattern") or {}),
        }
    if renamed.keys() != tensors.keys():
        config = config | {"target_modules": "all-linear"}  # which stands for the layers that it has
    return config, renamed


def _fuse_qkv(layer: str, tensors: Tensors) -> None:
    """Replace the three pairs of Qwen3.5's linear attention with one of three times the rank."""
    a, b = ([tensors.pop(f"{layer}.in_proj_{part}.lora_{x}.weight") for part in "qkv"] for x in "AB")
    tensors[f"{layer}.in_proj_qkv.lora_A.weight"] = torch.cat(a)
    tensors[f"{layer}.in_proj_qkv.lora_B.weight"] = torch.block_diag(*b)
