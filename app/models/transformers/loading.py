"""A checkpoint as a transformers model, unless its config already shows that we cannot drive it."""

from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig

from app.errors import LoadError
from app.models.checkpoint import Tensors, refuse_unused, weight_files

_LAYER_TYPES = {"full_attention", "sliding_attention"}


class Inexact(Exception):
    """Why an architecture cannot be served, as a clause about it."""


def load_model(config: PreTrainedConfig, folder: Path, dtype: torch.dtype) -> Any:
    """Its weights are as they were saved. Constants, such as Gemma's embedding scale, are in `dtype`."""
    _check_architecture(config)
    weights = _read_weights(folder)
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation="eager", trust_remote_code=False
        )
    model.load_state_dict(weights, assign=True)
    return model.eval().requires_grad_(False)


def exact_positions(config: PreTrainedConfig) -> int:
    """Dynamic and long RoPE change their frequencies past some length, for the whole batch. Stop there."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    ropes = [rope, *(of_layer_type for of_layer_type in rope.values() if isinstance(of_layer_type, dict))]
    limits = [
        each["original_max_position_embeddings"] for each in ropes if each.get("rope_type") == "longrope"
    ]
    return int(min([text.max_position_embeddings, *limits]))  # the first is where dynamic RoPE changes


def _check_architecture(config: PreTrainedConfig) -> None:
    if config.is_encoder_decoder:
        raise Inexact("it is an encoder-decoder")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Inexact("it is not a causal language model")
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if others := sorted(set(getattr(config.get_text_config(), "layer_types", None) or ()) - _LAYER_TYPES):
        raise Inexact(f"it has '{others[0]}' layers, and only full and sliding attention are served")
    if not model_class.is_backend_compatible():
        raise Inexact("transformers does not let its attention be replaced")


def _read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """By the names of the model's modules, to which only transformers can map those in the files."""
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=Tensors(weight_files(folder)).dtype,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,  # so that it is reported, and we can name the tensor
        output_loading_info=True,
    )
    saved, report = loaded
    if missing := report["missing_keys"]:
        raise LoadError(f"{folder} lacks the tensor {min(missing)}.")
    if mismatched := report["mismatched_keys"]:
        name, found, wanted = min(mismatched)
        raise LoadError(f"{name} in {folder} has the shape {list(found)}, not {list(wanted)}.")
    refuse_unused(folder, report["unexpected_keys"])
    weights: dict[str, torch.Tensor] = saved.state_dict()
    saved.to("meta")  # or it would hold on to every weight until the next garbage collection
    return weights
