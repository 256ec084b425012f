"""For each architecture that GGUF files may have, the config fields that its metadata gives."""

from collections.abc import Callable

import numpy as np
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from app.sources.gguf.header import Fields, GgufHeader

# YaRN's settings, by their names in a file.
_YARN_KEYS = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_truncate": "truncate"}
_DEEPSEEK_V4_KEYS = {
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "qk_rope_head_dim": "rope.dimension_count",
    "q_lora_rank": "attention.q_lora_rank",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "sliding_window": "attention.sliding_window",
    "compress_ratios": "attention.compress_ratios",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
    "num_hash_layers": "hash_layer_count",
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "routed_scaling_factor": "expert_weights_scale",
}


def _gpt2(header: GgufHeader) -> Fields:
    return {
        "model_type": "gpt2",
        "n_inner": header["feed_forward_length"],
        "layer_norm_epsilon": header["attention.layer_norm_epsilon"],
    }


def _llama_like(header: GgufHeader, rope: Fields | None = None) -> Fields:
    heads, kv_heads = header["attention.head_count"], header.get("attention.head_count_kv")
    return {
        "model_type": header.architecture,
        "intermediate_size": header.get("feed_forward_length") or header["expert_feed_forward_length"],
        "num_key_value_heads": max(kv_heads) if isinstance(kv_heads, list) else kv_heads or heads,
        "head_dim": header.get("attention.key_length", header["embedding_length"] // heads),
        "rms_norm_eps": header["attention.layer_norm_rms_epsilon"],
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "rope_parameters": rope or _rope(header),
    }


def _rope(header: GgufHeader, log_multiplier: float | None = None) -> Fields:
    """Return the RoPE parameters. The file has any `mscale_all_dim` times `log_multiplier`."""
    factor = header.get("rope.scaling.factor", header.get("rope.scale_linear"))  # as older files call it
    kind = header.get("rope.scaling.type", "linear" if factor else "none")
    rope: Fields = {"rope_type": kind, "rope_theta": header.get("rope.freq_base", 10_000.0)}
    yarn_keys = [key.rpartition(".")[2] for key in header.metadata if ".scaling.yarn_" in key]
    yarn = {key: header.get(f"rope.scaling.{key}") for key in yarn_keys}
    if kind == "none":
        return rope | {"rope_type": "default"}
    if log_multiplier and (mscale := yarn.pop("yarn_log_multiplier", 0)):
        rope |= dict.fromkeys(["mscale", "mscale_all_dim"], round(mscale / log_multiplier, 6))
    if kind not in ("linear", "yarn") or yarn.keys() - _YARN_KEYS.keys():
        raise ValueError(f"its rotary scaling '{kind}' is not plain linear or YaRN scaling")
    if kind == "yarn":
        rope["original_max_position_embeddings"] = header["rope.scaling.original_context_length"]
        rope |= {_YARN_KEYS[key]: value for key, value in yarn.items()}
    return rope | {"factor": factor or header["rope.scaling.factor"]}


def _llama(header: GgufHeader) -> Fields:
    fields = _llama_like(header)
    if divisors := header.rope_factors().get("rope_freqs.weight"):
        fields["rope_parameters"] = _llama3_rope(header, divisors)
    if header.get("expert_count"):
        fields |= _experts(header, "num_local_experts") | {"model_type": "mixtral"}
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


def _experts(header: GgufHeader, count_key: str = "num_experts") -> Fields:
    fields = {count_key: header["expert_count"], "num_experts_per_tok": header["expert_used_count"]}
    size = header.get("expert_feed_forward_length")
    return fields | ({"moe_intermediate_size": size} if size else {})


def _layer_types(header: GgufHeader, without_kv: str) -> list[str]:
    """Return each layer's type, for a file that gives its recurrent layers no KV heads."""
    return ["full_attention" if heads else without_kv for heads in header.by_layer("attention.head_count_kv")]


def _ministral3(header: GgufHeader) -> Fields:
    fields: Fields = _llama_like(header, _rope(header, log_multiplier=1.0)) | {"sliding_window": None}
    if not (beta := header.get("attention.temperature_scale")):
        return fields | {"model_type": "mistral"}
    fields["rope_parameters"]["llama_4_scaling_beta"] = beta
    return fields | {"model_type": "ministral3"}


def _smollm3(header: GgufHeader) -> Fields:
    pattern = header.get("attention.rope_pattern")  # without it, every fourth layer has no RoPE
    return _llama_like(header) | {"no_rope_layers": pattern and [int(has_rope) for has_rope in pattern]}


def _gemma4(header: GgufHeader) -> Fields:
    is_sliding = header.by_layer("attention.sliding_window_pattern")
    kv_heads = header.by_layer("attention.head_count_kv")
    first_full, sizes = is_sliding.index(False), header.by_layer("feed_forward_length")
    divisors = header.rope_factors()["rope_freqs.weight"]  # huge for the features that are not rotated
    full = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1.0) / len(divisors)}
    experts = (
        {"enable_moe_block": True, "top_k_experts": header["expert_used_count"], **_experts(header)}
        if header.get("expert_count")
        else {}
    )
    return experts | {
        "model_type": "gemma4_text",
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "layer_types": ["sliding_attention" if each else "full_attention" for each in is_sliding],
        "sliding_window": header["attention.sliding_window"],
        "head_dim": header["attention.key_length_swa"],
        "global_head_dim": header["attention.key_length"],
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in header.tensors,
        "num_kv_shared_layers": header.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": header.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": len(header.tokenizer("tokens")),
        "rms_norm_eps": header["attention.layer_norm_rms_epsilon"],
        "final_logit_softcapping": header.get("final_logit_softcapping"),
        "rope_parameters": {
            "full_attention": full | {"rope_theta": header["rope.freq_base"]},
            "sliding_attention": {"rope_type": "default", "rope_theta": header["rope.freq_base_swa"]},
        },
    }


def _granite(header: GgufHeader) -> Fields:
    return _llama_like(header) | {
        "attention_multiplier": header["attention.scale"],
        "embedding_multiplier": header["embedding_scale"],
        "residual_multiplier": header["residual_scale"],
        "logits_scaling": header["logit_scale"],
    }


def _granite_moe(header: GgufHeader) -> Fields:
    fields = _granite(header) | _experts(header, "num_local_experts")
    shared = header.get("expert_shared_feed_forward_length")
    return fields | ({"model_type": "granitemoeshared", "shared_intermediate_size": shared} if shared else {})


def _granite_hybrid(header: GgufHeader) -> Fields:
    return _granite(header) | {
        "model_type": "granitemoehybrid",
        "layer_types": _layer_types(header, "linear_attention"),
        "position_embedding_type": "rope" if header.get("rope.scaling.finetuned", True) else None,
        "num_local_experts": header.get("expert_count", 0),
        "num_experts_per_tok": header.get("expert_used_count", 0),
        "shared_intermediate_size": header["expert_shared_feed_forward_length"],
        "mamba_expand": header["ssm.inner_size"] // header["embedding_length"],
        "mamba_n_heads": header["ssm.time_step_rank"],
        "mamba_n_groups": header["ssm.group_count"],
        "mamba_d_state": header["ssm.state_size"],
        "mamba_d_conv": header["ssm.conv_kernel"],
        "mamba_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in header.tensors),
    }


def _qwen3_next(header: GgufHeader, model_type: str) -> Fields:
    fields, interval = _llama_like(header), header.get("full_attention_interval", 4)
    usual = [(index + 1) % interval != 0 for index in range(header.num_layers)]
    is_recurrent = header.get("attention.recurrent_layers", usual)[: header.num_layers]
    fields["rope_parameters"]["partial_rotary_factor"] = header["rope.dimension_count"] / fields["head_dim"]
    if header.get("expert_count"):
        fields |= _experts(header) | {
            "shared_expert_intermediate_size": header["expert_shared_feed_forward_length"]
        }
    return fields | {
        "model_type": model_type,
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_recurrent],
        "linear_conv_kernel_dim": header["ssm.conv_kernel"],
        "linear_num_key_heads": header["ssm.group_count"],
        "linear_key_head_dim": header["ssm.state_size"],
        "linear_num_value_heads": header["ssm.time_step_rank"],
        "linear_value_head_dim": header["ssm.inner_size"] // header["ssm.time_step_rank"],
    }


def _gpt_oss(header: GgufHeader) -> Fields:
    fields = _llama_like(header, {"truncate": False} | _rope(header))  # older files do not say so
    fields |= _experts(header, "num_local_experts")
    return fields | {"model_type": "gpt_oss", "sliding_window": header["attention.sliding_window"]}


def _deepseek(header: GgufHeader) -> Fields:
    if not any("exp_probs_b" in name for name in header.tensors):
        raise ValueError("its router is DeepSeek-V2's, and only V3's is served")
    # Older files do not state the groups. DeepSeek's own models have 256 experts, and the others no groups.
    groups, top_groups = (8, 4) if header["expert_count"] == 256 else (1, 1)
    rope_dim = header["rope.dimension_count"]
    key_dim, value_dim = (
        header.get(f"attention.{x}_length_mla") or header[f"attention.{x}_length"] for x in ("key", "value")
    )
    fields = _llama_like(header, _rope(header, log_multiplier=0.1)) | _experts(header, "n_routed_experts")
    return fields | {
        "model_type": "deepseek_v3",
        "num_key_value_heads": header["attention.head_count"],
        "head_dim": rope_dim,
        "q_lora_rank": header.get("attention.q_lora_rank"),
        "kv_lora_rank": header["attention.kv_lora_rank"],
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": value_dim,
        "first_k_dense_replace": header["leading_dense_block_count"],
        "n_shared_experts": header["expert_shared_count"],
        "n_group": header.get("expert_group_count", groups),
        "topk_group": header.get("expert_group_used_count", top_groups),
        "routed_scaling_factor": header.get("expert_weights_scale", 1.0),
        "norm_topk_prob": header.get("expert_weights_norm", False),
    }


def _deepseek_v4(header: GgufHeader) -> Fields:
    limits = set(header.by_layer("swiglu_clamp_exp"))
    if header.get("swiglu_clamp_shexp"):
        limits.update(header.by_layer("swiglu_clamp_shexp"))
    if len(limits) > 1:
        raise ValueError("its experts have several limits for their activations")
    if ratios := set(header.by_layer("attention.compress_ratios")) - {0, 4, 128}:
        raise ValueError(f"it has a layer that compresses by {min(ratios)}, and not by 4 or 128")
    rope = _rope(header)
    return {name: header[key] for name, key in _DEEPSEEK_V4_KEYS.items()} | {
        "model_type": "deepseek_v4",
        "rope_theta": rope["rope_theta"],
        "rope_parameters": rope,
        "swiglu_limit": limits.pop(),
    }


def _lfm2(header: GgufHeader) -> Fields:
    return _llama_like(header) | {
        "layer_types": _layer_types(header, "conv"),
        "norm_eps": header["attention.layer_norm_rms_epsilon"],
        "conv_L_cache": header["shortconv.l_cache"],
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in header.tensors),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(header: GgufHeader) -> Fields:
    fields = _lfm2(header) | _experts(header)
    return fields | {
        "model_type": "lfm2_moe",
        "num_dense_layers": header["leading_dense_block_count"],
        "use_expert_bias": any("exp_probs_b" in name for name in header.tensors),
    }


ARCHITECTURES: dict[str, Callable[[GgufHeader], Fields]] = {
    "llama": _llama,
    "mistral3": _ministral3,
    "smollm3": _smollm3,
    "qwen2": _llama_like,
    "qwen3": _llama_like,
    "qwen3moe": lambda header: (
        _llama_like(header) | _experts(header) | {"model_type": "qwen3_moe", "norm_topk_prob": True}
    ),
    "qwen3vl": lambda header: _llama_like(header) | {"model_type": "qwen3_vl_text"},
    "qwen3next": lambda header: _qwen3_next(header, "qwen3_next"),
    "qwen35": lambda header: _qwen3_next(header, "qwen3_5_text"),
    "qwen35moe": lambda header: _qwen3_next(header, "qwen3_5_moe_text"),
    "gemma2": lambda header: _gemma(header, layers_of_27b=46),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "granite": _granite,
    "granitemoe": _granite_moe,
    "granitehybrid": _granite_hybrid,
    "phi3": _phi3,
    "gpt2": _gpt2,
    "gpt-oss": _gpt_oss,
    "deepseek2": _deepseek,
    "deepseek4": _deepseek_v4,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2_moe,
}
