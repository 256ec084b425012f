"""A small random model of each native family, with every feature that the family has."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.checkpoints import SHAPE, save_weights

WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
LONG_ROPE = {
    "original_max_position_embeddings": 64,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "short_factor": [1.0, 1.5, 2.0],
        "long_factor": [4.0, 8.0, 9.0],
    },
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
LOCAL_EXPERTS = {
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "intermediate_size": 36,
}  # gate_up is square
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
    "head_dim": 24,
}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 19}
MAMBA = {
    "layer_types": ["linear_attention", "full_attention"],
    "mamba_n_heads": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 10,
    "mamba_chunk_size": 16,
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "sliding_window": 9,
    "layer_types": WINDOWS["layer_types"] * 2,
    "global_head_dim": 16,
    "final_logit_softcapping": 5.0,
}
LATENT = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 20,
    "qk_rope_head_dim": 6,
    "head_dim": 6,
    "qk_nope_head_dim": 10,
    "v_head_dim": 14,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 21,
}
COMPRESSED = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["hash_moe", "hash_moe", "moe"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 19},
    "sliding_window": 9,
    "num_key_value_heads": 1,
    "head_dim": 20,
    "partial_rotary_factor": 0.4,
    "q_lora_rank": 18,
    "o_groups": 2,
    "o_lora_rank": 11,
    "index_n_heads": 35,  # with few heads, scores would tie at zero
    "index_head_dim": 10,
    "index_topk": 5,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "intermediate_size": 21,
    "moe_intermediate_size": 21,
    "swiglu_limit": 2.0,
}
LFM2 = {"layer_types": ["conv", "full_attention"], "conv_bias": True}

FAMILIES = {  # the `model_type`, and how the config differs from `SHAPE`
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "ministral3": (
        "ministral3",
        {"rope_parameters": YARN | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.5}},
    ),
    "mixtral": ("mixtral", LOCAL_EXPERTS | {"sliding_window": 9}),
    "phi3": ("phi3", LONG_ROPE | {"sliding_window": 9}),
    "gemma3": ("gemma3_text", WINDOWS | {"query_pre_attn_scalar": 7}),
    "gemma4": (
        "gemma4_text",
        GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 5},
    ),
    "gemma4 with experts": (
        "gemma4_text",
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 21},
    ),
    "granite": ("granite", GRANITE),
    "granite with experts": ("granitemoe", GRANITE | LOCAL_EXPERTS),
    "granite 4": (
        "granitemoehybrid",
        GRANITE
        | {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope", "num_local_experts": 0}
        | {"shared_intermediate_size": 50, "mamba_n_heads": 8},
    ),
    "granite with mamba": (
        "granitemoehybrid",
        GRANITE | LOCAL_EXPERTS | MAMBA | {"shared_intermediate_size": 50},
    ),
    "qwen3 with experts": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "qwen3-next": ("qwen3_next", DELTA_NET | SHARED_EXPERT),
    "qwen3.5": ("qwen3_5_text", DELTA_NET),
    "qwen3.5 with experts": ("qwen3_5_moe_text", DELTA_NET | SHARED_EXPERT),
    "gpt-oss": (
        "gpt_oss",
        WINDOWS | LOCAL_EXPERTS | {"rope_parameters": YARN | {"truncate": False}, "glu_limit": 2.0},
    ),
    "deepseek": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": 18, "rope_parameters": YARN | {"mscale_all_dim": 1.0, "mscale": 1.0}},
    ),
    "deepseek with plain queries": ("deepseek_v3", LATENT | {"q_lora_rank": None, "rope_interleave": False}),
    "deepseek v4": ("deepseek_v4", COMPRESSED | {"rope_parameters": YARN}),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 8}),
    "lfm2 with experts": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1}),
}
RECURRENT = ["granite with mamba", "qwen3.5", "lfm2"]


def family_config(family, **overrides):
    architecture, own = FAMILIES[family]
    config = {"vocab_size": 301, "pad_token_id": 0} | own | overrides
    if architecture == "gemma4_text":
        config["vocab_size_per_layer_input"] = config["vocab_size"]
    return architecture, config


def save_family(folder, family, dtype=torch.float32, seed=0, **overrides):
    architecture, config = family_config(family, **overrides)
    return save_weights(folder, architecture, dtype, seed, **config)


def save_multimodal(folder, architecture, text_architecture, text, vision):
    text_config = AutoConfig.for_model(
        text_architecture, **SHAPE | {"vocab_size": 301, "pad_token_id": 0} | text
    )
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, text_config=text_config.to_dict(), vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder
