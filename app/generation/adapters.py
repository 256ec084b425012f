"""Reading a PEFT LoRA adapter. Whatever we would not compute as PEFT does is refused."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

from app.errors import LoadError
from app.generation.checkpoint import Tensors
from app.generation.decoder import Decoder
from app.kernels.interface import Lora, LowRank

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# Many variants of LoRA save tensors that pass every shape check, so the config is held to an allow-list.
_HONOURED = {
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "base_model_name_or_path",
}
_HARMLESS = {
    "auto_mapping",
    "eva_config",
    "fan_in_fan_out",  # says how the base stores its weights; the pairs are saved the same way regardless
    "inference_mode",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others change the base weights
}
_UNSET: tuple[Any, ...] = (None, False, {}, [])


@dataclass(frozen=True)
class Adapter:
    lora: Lora
    trained_on: str | None  # the name of its base model, as its author had it
    vocab_size: int
    nbytes: int  # of memory


def load_adapter(folder: Path, decoder: Decoder) -> Adapter:
    config = _read_config(folder / CONFIG)
    if any(check_target_module_exists(config, name) for name in (decoder.embedding_name, decoder.head_name)):
        raise LoadError(
            f"{folder / CONFIG} targets the embeddings or the output head, which is not supported."
        )

    tensors = Tensors([folder / WEIGHTS])
    pairs = defaultdict(list)
    for name, projection in decoder.projections.items():
        if check_target_module_exists(config, name):
            rank = _setting(config.rank_pattern, name, config.r)
            alpha = _setting(config.alpha_pattern, name, config.lora_alpha)
            a = tensors.take(f"base_model.model.{name}.lora_A.weight", rank, projection.inputs)
            b = tensors.take(f"base_model.model.{name}.lora_B.weight", projection.outputs, rank)
            scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
            pairs[projection.site].append(LowRank(a, b, scale, projection.column))
    if not pairs:
        raise LoadError(f"{folder / CONFIG} targets no layer of this model.")
    tensors.refuse_leftovers()
    nbytes = sum(pair.a.nbytes + pair.b.nbytes for group in pairs.values() for pair in group)
    lora = decoder.kernels.lora(pairs, decoder.sites)
    return Adapter(lora, config.base_model_name_or_path, decoder.vocab_size, nbytes)


def _setting(pattern: dict[str, int] | None, module: str, default: int) -> int:
    return pattern.get(get_pattern_key(list(pattern), module), default) if pattern else default


def _read_config(path: Path) -> LoraConfig:
    try:
        fields = dict(json.loads(path.read_bytes()))
        for key, value in fields.items():
            if key not in _HONOURED | _HARMLESS and value not in _CHOICES.get(key, _UNSET):
                raise LoadError(f"{path} sets `{key}: {json.dumps(value)}`, which cannot be served exactly.")
        if not fields.get("target_modules"):
            raise LoadError(f"{path} has no `target_modules`.")
        return LoraConfig(**{key: value for key, value in fields.items() if key in _HONOURED})
    except (OSError, TypeError, ValueError) as error:
        raise LoadError(f"Cannot read {path}: {error}") from error
