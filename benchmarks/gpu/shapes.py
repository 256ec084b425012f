"""The models that are made up: each is the config of a real one, or as small as the kernels allow."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Shape:
    """The fields of a transformers config, for any of a decoder, a model that takes images and an encoder."""

    decoder: dict[str, Any] | None = None
    multimodal: dict[str, Any] | None = None
    encoder: dict[str, Any] | None = None
    has_targets: bool = False
    # Whether any two runs in half precision differ widely, as when rounding changes a token's experts.
    amplifies_rounding: bool = False

    @property
    def bandwidth_target(self) -> float | None:
        """The share of the bandwidth's limit that one stream should reach. A small dense model has none."""
        return 0.7 if self.has_targets else 0.5 if self.amplifies_rounding else None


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
    # A hybrid: three in four of its layers are recurrent.
    "qwen3.5-2b": Shape(
        decoder={
            "model_type": "qwen3_5_text",
            "vocab_size": 248320,
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 24,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "tie_word_embeddings": True,
        },
        amplifies_rounding=True,
    ),
    # The two with experts have only some of their layers, as the whole ones take minutes to write.
    "qwen3-30b-a3b-6-layers": Shape(
        decoder={
            "model_type": "qwen3_moe",
            "vocab_size": 151936,
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
            "num_hidden_layers": 6,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
        },
        amplifies_rounding=True,
    ),
    # It has DeepSeek-V3's architecture, with latent attention.
    "moonlight-16b-6-layers": Shape(
        decoder={
            "model_type": "deepseek_v3",
            "vocab_size": 163840,
            "hidden_size": 2048,
            "intermediate_size": 11264,
            "moe_intermediate_size": 1408,
            "n_routed_experts": 64,
            "n_shared_experts": 2,
            "num_experts_per_tok": 6,
            "n_group": 1,
            "topk_group": 1,
            "routed_scaling_factor": 1.0,
            "first_k_dense_replace": 1,
            "num_hidden_layers": 6,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "q_lora_rank": None,
            "max_position_embeddings": 8192,
        },
        amplifies_rounding=True,
    ),
    "qwen3-vl-2b": Shape(
        multimodal={
            "model_type": "qwen3_vl",
            "tie_word_embeddings": True,
            "text_config": {
                "vocab_size": 151936,
                "hidden_size": 2048,
                "intermediate_size": 6144,
                "num_hidden_layers": 28,
                "num_attention_heads": 16,
                "num_key_value_heads": 8,
                "max_position_embeddings": 8192,
                "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
            },
            "vision_config": {
                "depth": 24,
                "hidden_size": 1024,
                "intermediate_size": 4096,
                "out_hidden_size": 2048,
                "deepstack_visual_indexes": [5, 11, 17],
            },
        }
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
        multimodal={
            "model_type": "qwen3_vl",
            "text_config": {
                "vocab_size": 288,
                "hidden_size": 32,
                "intermediate_size": 48,
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
                "num_key_value_heads": 1,
                "head_dim": 16,
                "max_position_embeddings": 128,
                "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]},
            },
            "vision_config": {
                "depth": 2,
                "hidden_size": 16,
                "intermediate_size": 24,
                "num_heads": 2,
                "out_hidden_size": 32,
                "deepstack_visual_indexes": [0],
            },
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
