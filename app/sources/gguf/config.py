"""Builds a model's config from the metadata of a GGUF file.

transformers would make one, but without the file's rotary scaling, soft caps or attention scale. Such a model
loads and is silently wrong, so the config is made here, for the architectures whose metadata we know in full.
"""

import re
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from app.sources.gguf.families import ARCHITECTURES
from app.sources.gguf.header import GgufHeader

# Forks of llama.cpp use these keys, under any prefix, to say that each layer's input is rotated.
_ROTATION = re.compile(r"^(?!general\.|tokenizer\.).*(hadamard|rotation)")
# Settings that the tensors' shapes imply, or that matter only to images, to embedding or to another scaling.
_HARMLESS = re.compile(
    r"vocab_size.*|.*feed_forward_length|pooling_type|attention\.layer_norm_epsilon|(vision|audio|mm)\..*"
    r"|.*deepstack.*|rope\.(dimension_sections|section_order|scale_linear|scaling\.original_context_length)"
    r"|ssm\.(conv_kernel|inner_size|state_size|time_step_rank|group_count)"
)
_SLIDING_PERIODS = {"gemma2": 2, "gemma3": 6, "gpt-oss": 2}  # every so many layers, one has full attention
_SOFTMAX, _SIGMOID, _SQRT_SOFTPLUS = 1, 2, 4
_GATING = {"deepseek2": _SIGMOID, "lfm2moe": _SIGMOID, "deepseek4": _SQRT_SOFTPLUS}


def model_config(header: GgufHeader) -> PreTrainedConfig:
    if header.metadata.get("general.type") == "adapter":
        raise ValueError("it is an adapter: list it under `adapters`")
    if (count := header.metadata.get("split.count") or 1) != len(header.files):
        raise ValueError(f"it is one of {count} parts, whose names must end like `-00001-of-{count:05}.gguf`")
    if header.architecture not in ARCHITECTURES:
        raise ValueError(f"its architecture '{header.architecture}' is not one of {', '.join(ARCHITECTURES)}")
    if not header.tokenizer("tokens"):
        raise ValueError("it has no vocabulary")
    if not any(".nextn." in name for name in header.tensors):  # ds4's files count a layer that they lack
        header.metadata.pop("deepseek4.nextn_predict_layers", None)
    config: PreTrainedConfig = AutoConfig.for_model(
        vocab_size=len(header.tokenizer("tokens")),
        bos_token_id=header.tokenizer("bos_token_id"),
        eos_token_id=header.tokenizer("eos_token_id"),
        pad_token_id=None,
        tie_word_embeddings="output.weight" not in header.tensors,
        max_position_embeddings=header["context_length"],
        num_hidden_layers=header.num_layers,
        hidden_size=header["embedding_length"],
        num_attention_heads=header["attention.head_count"],
        **ARCHITECTURES[header.architecture](header),
    )
    if count := header["block_count"] - header.num_layers:
        config.num_nextn_predict_layers = count
    _check_nothing_is_left(header, config)
    return config


def _check_nothing_is_left(header: GgufHeader, config: PreTrainedConfig) -> None:
    """Raise if a setting that the config does not have could change what the model computes."""
    if rotation := next(filter(_ROTATION.search, header.metadata), None):
        raise ValueError(f"its metadata has {rotation}, and rotated weights are not implemented")
    unread, assumed = header.unread(), _assumed_settings(header, config)
    for key, value in unread.items():
        if not (_HARMLESS.fullmatch(key) or (value in assumed[key] if key in assumed else not value)):
            raise ValueError(f"its setting {header.architecture}.{key} = {value!r:.60} is not implemented")


def _assumed_settings(header: GgufHeader, config: PreTrainedConfig) -> dict[str, list[Any]]:
    """Return the values with which we compute, for the settings that are not read. Any other must be off."""
    architecture, default_dim = header.architecture, config.hidden_size // config.num_attention_heads
    head_dim = header.get("attention.key_length", default_dim)
    sliding_dim = header.get("attention.key_length_swa")
    is_sliding = [kind == "sliding_attention" for kind in getattr(config, "layer_types", None) or ()]
    return {
        "attention.causal": [True],
        "attention.head_count_kv": [config.num_attention_heads],
        "attention.key_length": [default_dim],
        "attention.value_length": [getattr(config, "kv_lora_rank", head_dim)],
        "attention.value_length_swa": [sliding_dim],
        "attention.sliding_window_pattern": [is_sliding, _SLIDING_PERIODS.get(architecture)],
        "attention.temperature_length": [header.get("rope.scaling.original_context_length")],
        "embedding_length_out": [config.hidden_size * getattr(config, "hc_mult", 1)],
        "attention.rope_pattern": [[True] * header.num_layers],
        "rope.dimension_count": [head_dim],
        "rope.dimension_count_swa": [sliding_dim],
        "rope.freq_base_swa": [header.get("rope.freq_base", 10_000.0)],
        "rope.scaling.attn_factor": [1.0],
        "expert_gating_func": [0, _GATING.get(architecture, _SOFTMAX)],
        "expert_group_count": [0, 1],
        "expert_group_used_count": [0, 1],
        "expert_weights_scale": [0.0, 1.0],
        "expert_weights_norm": [architecture == "deepseek4"],
        "hidden_activation": [getattr(config, "hidden_activation", "silu")],
        # Granite's files turn RoPE off with this. In others it is only a remark.
        "rope.scaling.finetuned": [True] if architecture.startswith("granite") else [True, False],
    }
