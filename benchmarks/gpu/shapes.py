"""The models that are made up: each is the config of a real one, or as small as the kernels allow."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Shape:
    """The fields of a transformers config, for a decoder, an encoder or both."""

    decoder: dict[str, Any] | None = None
    encoder: dict[str, Any] | None = None
    has_targets: bool = False


SHAPES = {
    "qwen2.5-0.5b": Shape(
        decoder={
            "model_type": "qwen2",
            "vocab_size": 151936,
            "hidden_size": 896,
            "intermediate_size": 4864,
            "num_hidden_layers": 24,
            "num_attention_heads": 14,
            "num_key_value_heads": 2,
            "max_position_embeddings": 32768,
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
        }
    ),
    "llama-3-8b": Shape(
        decoder={
            "model_type": "llama",
            "vocab_size": 128256,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "max_position_embeddings": 8192,
            "rope_theta": 5e5,
            "rms_norm_eps": 1e-5,
        },
        has_targets=True,
    ),
    "bert-base": Shape(
        encoder={
            "model_type": "bert",
            "vocab_size": 30522,
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_hidden_layers": 12,
            "num_attention_heads": 12,
        },
        has_targets=True,
    ),
    "tiny": Shape(
        decoder={
            "model_type": "qwen2",
            "vocab_size": 128,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
        },
        encoder={
            "model_type": "bert",
            "vocab_size": 128,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        },
    ),
}
REAL = [name for name in SHAPES if name != "tiny"]
