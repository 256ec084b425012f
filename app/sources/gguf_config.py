"""Builds a model's config from the metadata of a GGUF file.

transformers would make one, but without the file's rotary scaling, soft caps or attention scale. Such a model
loads and is silently wrong, so the config is made here, for the architectures whose metadata we know in full.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader
from transformers import AutoConfig, PreTrainedConfig
from transformers.integrations.gguf.reader import read_gguf_metadata
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

Fields = dict[str, Any]

# Settings that llama.cpp stores as tensors.
ROPE_TENSORS = {"rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"}


class GgufHeader:
    """The metadata and tensor names of a GGUF model. Its keys are relative to the architecture's prefix."""

    def __init__(self, file: Path, *further_parts: Path) -> None:
        self.file, self.files = file, (file, *further_parts)
        self.metadata, names = read_gguf_metadata(str(file), ("tokenizer.ggml.tokens",))
        self.tensors = {
            *names,
            *(tensor.name for part in further_parts for tensor in GGUFReader(part).tensors),
        }
        self.architecture: str = self.metadata["general.architecture"]

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise ValueError(f"its metadata lacks {self.architecture}.{key}")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def tokenizer(self, key: str) -> Any:
        return self.metadata.get(f"tokenizer.ggml.{key}")

    def rope_factors(self) -> dict[str, list[float]]:
        if not self.tensors & ROPE_TENSORS:
            return {}  # early, because GGUFReader takes seconds
        tensors = [tensor for file in self.files for tensor in GGUFReader(file).tensors]
        return {tensor.name: tensor.data.tolist() for tensor in tensors if tensor.name in ROPE_TENSORS}


def model_config(header: GgufHeader) -> PreTrainedConfig:
    if header.metadata.get("general.type") == "adapter":
        raise ValueError("it is an adapter: list it under `adapters`")
    if (count := header.metadata.get("split.count") or 1) != len(header.files):
        raise ValueError(f"it is one of {count} parts, whose names must end like `-00001-of-{count:05}.gguf`")
    if header.architecture not in _ARCHITECTURES:
        raise ValueError(
            f"its architecture '{header.architecture}' is not one of {', '.join(_ARCHITECTURES)}"
        )
    if header.get("expert_count"):
        raise ValueError("it is a mixture of experts")
    if not header.tokenizer("tokens"):
        raise ValueError("it has no vocabulary")
    config: PreTrainedConfig = AutoConfig.for_model(
        vocab_size=len(header.tokenizer("tokens")),
        bos_token_id=header.tokenizer("bos_token_id"),
        eos_token_id=header.tokenizer("eos_token_id"),
        pad_token_id=None,
        tie_word_embeddings="output.weight" not in header.tensors,
        max_position_embeddings=header["context_length"],
        num_hidden_layers=header["block_count"],
        hidden_size=header["embedding_length"],
        num_attention_heads=header["attention.head_count"],
        **_ARCHITECTURES[header.architecture](header),
    )
    return config


def _gpt2(header: GgufHeader) -> Fields:
    return {
        "model_type": "gpt2",
        "n_inner": header["feed_forward_length"],
        "layer_norm_epsilon": header["attention.layer_norm_epsilon"],
    }


def _llama_like(header: GgufHeader) -> Fields:
    heads = header["attention.head_count"]
    return {
        "model_type": header.architecture,
        "intermediate_size": header["feed_forward_length"],
        "num_key_value_heads": header.get("attention.head_count_kv", heads),
        "head_dim": header.get("attention.key_length", header["embedding_length"] // heads),
        "rms_norm_eps": header["attention.layer_norm_rms_epsilon"],
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "rope_parameters": _rope(header),
    }


def _rope(header: GgufHeader) -> Fields:
    factor = header.get("rope.scaling.factor", header.get("rope.scale_linear"))  # as older files call it
    kind = header.get("rope.scaling.type", "linear" if factor else "none")
    rope: Fields = {"rope_type": kind, "rope_theta": header.get("rope.freq_base", 10_000.0)}
    if kind == "none":
        return rope | {"rope_type": "default"}
    if kind not in ("linear", "yarn") or any(".rope.scaling.yarn_" in key for key in header.metadata):
        raise ValueError(f"its rotary scaling '{kind}' is not plain linear or YaRN scaling")
    if kind == "yarn":
        rope["original_max_position_embeddings"] = header["rope.scaling.original_context_length"]
    return rope | {"factor": factor or header["rope.scaling.factor"]}


def _llama(header: GgufHeader) -> Fields:
    fields = _llama_like(header)
    if divisors := header.rope_factors().get("rope_freqs.weight"):
        fields["rope_parameters"] = _llama3_rope(header, divisors)
    return fields


def _llama3_rope(header: GgufHeader, divisors: list[float]) -> Fields:
    """Recover Llama 3's RoPE scaling from the file's per-frequency divisors. Only its factor varies."""
    rope: Fields = _rope(header) | {"rope_type": "llama3", "factor": max(divisors)}
    rope |= {"original_max_position_embeddings": 8192, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    shape = {"head_dim": 2 * len(divisors), "max_position_embeddings": header["context_length"]}
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.for_model("llama", rope_parameters=rope, **shape))
    inv_freq = rope["rope_theta"] ** -np.linspace(0, 1, len(divisors), endpoint=False)
    if not np.allclose(inv_freq / scaled.numpy(), divisors, rtol=1e-4):
        raise ValueError("its rotary frequencies are not scaled as Llama 3's are")
    return rope


def _phi3(header: GgufHeader) -> Fields:
    fields = _llama_like(header)
    rope = fields["rope_parameters"]
    rope["partial_rotary_factor"] = header["rope.dimension_count"] / fields["head_dim"]
    if factors := header.rope_factors():
        rope |= {f"{length}_factor": factors[f"rope_factors_{length}.weight"] for length in ("short", "long")}
        rope |= {"rope_type": "longrope", "attention_factor": header["rope.scaling.attn_factor"]}
        fields["original_max_position_embeddings"] = header["rope.scaling.original_context_length"]
    return fields | {"sliding_window": header.get("attention.sliding_window") or None}


def _gemma(header: GgufHeader, layers_of_27b: int) -> Fields:
    fields = _llama_like(header)
    # No file states the attention scale. Only the 27B models depart from the usual one.
    is_27b = header["block_count"] == layers_of_27b
    scalar = header["embedding_length"] // header["attention.head_count"] if is_27b else fields["head_dim"]
    return fields | {
        "query_pre_attn_scalar": scalar,
        "sliding_window": header["attention.sliding_window"],
        "attn_logit_softcapping": header.get("attn_logit_softcapping"),
        "final_logit_softcapping": header.get("final_logit_softcapping"),
    }


def _gemma3(header: GgufHeader) -> Fields:
    local = {"rope_type": "default", "rope_theta": header.get("rope.freq_base_swa", 10_000.0)}
    return _gemma(header, layers_of_27b=62) | {
        "model_type": "gemma3_text",
        "rope_parameters": {"full_attention": _rope(header), "sliding_attention": local},
    }


_ARCHITECTURES: dict[str, Callable[[GgufHeader], Fields]] = {
    "llama": _llama,
    "qwen2": _llama_like,
    "qwen3": _llama_like,
    "gemma2": lambda header: _gemma(header, layers_of_27b=46),
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt2": _gpt2,
}
