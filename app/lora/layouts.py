"""Translates the adapters that other tools write, and older layouts of modules, into today's PEFT."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from app.errors import LoadError
from app.models.interface import NamedModules
from app.models.tensors import FOR_VISION, NOT_FOR_TEXT, TO_VISION_TOWER

Tensors = dict[str, Tensor]
PEFT_PREFIX = "base_model.model."

# A multimodal checkpoint's text model was `language_model.model`, and is now `model.language_model`.
_TEXT_MODEL = re.compile(
    r"^(language_model\.model|model\.language_model(\.model)?|model\.text_model|model)"
    r"\.(?=layers|embed(?!_vision|_audio)|norm|per_layer)"
)
# Those of DDP, torch.compile, FSDP and activation checkpointing, and PEFT's own if it was applied twice.
_TRAINING_WRAPPER = re.compile(
    r"^module\.|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
    r"|base_model\.model\.(?=base_model\.model\.)"
)
_ADAPTER_NAME = re.compile(
    r"(?<=\.lora_[AB])\.[^.]+(?=\.(weight|bias)$)|((?<=\.lora_embedding_[AB])|(?<=\.lora_magnitude_vector))\..+"
)


def is_for_text(name: str) -> bool:
    """Whether a module takes part in a prompt of text. A vision tower does not."""
    return not NOT_FOR_TEXT.match(name)


def is_for_vision(name: str) -> bool:
    """Whether a module is a part of a vision tower or of its projector."""
    return bool(FOR_VISION.match(name))


def in_tower_layout(name: str) -> str:
    """Return the name of a vision tower's module or tensor as transformers has it today."""
    for pattern, new in TO_VISION_TOWER:
        name = re.sub(pattern, new, name)
    return name


def in_base_layout(name: str, modules: NamedModules) -> str:
    """Return the name of a module or a tensor as this base model has it, whichever layout it is in."""
    if not (own := _TEXT_MODEL.match(modules.embedding.name)):
        return name
    return _TEXT_MODEL.sub(own[0], name).replace("language_model.lm_head", "lm_head")


def spellings(name: str) -> list[str]:
    """Return a module's name in each layout, any of which an adapter's config may use."""
    if is_for_vision(name):
        names = name, name.replace("vision_tower.", "vision_tower.vision_model.")
        return [*names, *(each.removeprefix("model.") for each in names)]
    prefixes = ("model.", "model.language_model.", "language_model.model.", "model.text_model.")
    return [name, *(_TEXT_MODEL.sub(prefix, name) for prefix in prefixes)]


def with_peft_prefix(tensors: Tensors) -> Tensors:
    """Rename tensors that were saved without PEFT's wrapper, in other wrappers or with the adapter's name."""
    keys = [_ADAPTER_NAME.sub("", _TRAINING_WRAPPER.sub("", key)) for key in tensors]
    prefix = "" if any(key.startswith(PEFT_PREFIX) for key in keys) else PEFT_PREFIX
    renamed = {prefix + key: tensor for key, tensor in zip(keys, tensors.values(), strict=True)}
    return renamed if len(renamed) == len(tensors) else tensors  # then the extra ones are refused as unused


def deinterleave_rope(tensors: Tensors, head_dim: int) -> Tensors:
    """Undo llama.cpp's order of a query or key head's rows: it rotates neighbours, and we rotate halves."""
    return {
        key: tensor.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        if key.endswith(("q_proj.lora_B.weight", "k_proj.lora_B.weight"))
        else tensor
        for key, tensor in tensors.items()
    }


def is_mlx(config: dict[str, Any]) -> bool:
    return "peft_type" not in config and bool(config.keys() & {"lora_parameters", "fine_tune_type"})


def from_mlx(path: Path, config: dict[str, Any], tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    """Return an mlx-lm adapter's config and tensors as PEFT would have saved them."""
    kind = config.get("fine_tune_type") or ("dora" if config.get("use_dora") else "lora")
    if kind not in ("lora", "dora"):
        raise LoadError(
            f"{path} has `fine_tune_type: {kind}`. Fuse it with mlx-lm, and serve that as a base model."
        )
    names = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
    converted, targets = {}, set()
    for key, tensor in tensors.items():
        module, _, matrix = key.rpartition(".")
        # mlx-lm's LoRA on a tied embedding also changes the LM head, which PEFT's does not.
        if matrix not in names or "embed" in module:
            raise LoadError(f"{path.parent} has the tensor {key}, which is no LoRA matrix of a linear layer.")
        converted[f"{module}.{names[matrix]}"] = tensor if matrix == "m" else tensor.T.contiguous()
        targets.add(module)
    rank, scale = (config["lora_parameters"][key] for key in ("rank", "scale"))
    peft = {
        "r": rank,
        "lora_alpha": scale * rank,
        "use_dora": kind == "dora",
        "target_modules": sorted(targets),
    }
    return peft | {"base_model_name_or_path": config.get("model")}, converted
