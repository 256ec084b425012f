"""The names that transformers gives to the tensors of a GGUF file, for the native models."""

import re

_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "token_embd_norm": "model.embedding_norm",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    **{f"output_hc_{x}.weight": f"model.hc_head.hc_{x}" for x in ("fn", "base", "scale")},
}
# Each key is a module, or a whole tensor's name. These are the usual names, and each family's follow.
_USUAL = {
    "attn_norm": "input_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "experts": "mlp.experts",
    **{f"nextn.{x}": x for x in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{x}": f"shared_head.{x}" for x in ("norm", "head")},
}
_DEEPSEEK = {
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{x}_shexp": f"mlp.shared_experts.{x}_proj" for x in ("gate", "up", "down")},
}
_COMPRESSOR = {"kv": "kv_proj", "gate": "gate_proj", "norm": "kv_norm", "ape.weight": "position_bias"}
_BY_MODEL_TYPE = {
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v4": {
        **_DEEPSEEK,
        "attn_q_a_norm": "self_attn.q_a_norm",
        "attn_kv": "self_attn.kv_proj",
        "attn_kv_a_norm": "self_attn.kv_norm",
        **{f"attn_output_{x}": f"self_attn.o_{x}_proj" for x in "ab"},
        **{f"attn_compressor_{x}": f"self_attn.compressor.{y}" for x, y in _COMPRESSOR.items()},
        **{f"indexer_compressor_{x}": f"self_attn.compressor.indexer.{y}" for x, y in _COMPRESSOR.items()},
        "indexer.attn_q_b": "self_attn.compressor.indexer.q_b_proj",
        "indexer.proj": "self_attn.compressor.indexer.scorer.weights_proj",
        "ffn_gate_tid2eid.weight": "mlp.gate.tid2eid",
        **{f"hc_{x}_{y}.weight": f"{x}_hc.{y}" for x in ("attn", "ffn") for y in ("fn", "base", "scale")},
        # These are in ds4's file of the MTP layer.
        **{f"hc_head_{x}.weight": f"hc_head.hc_{x}" for x in ("fn", "base", "scale")},
        **{x: x for x in ("e_proj", "h_proj", "enorm", "hnorm", "norm")},
    },
    "gemma4_text": {
        "ffn_norm": "pre_feedforward_layernorm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        **{f"post_ffw_norm{n}": f"post_feedforward_layernorm{n}" for n in ("", "_1", "_2")},
        "experts": "experts",
        "ffn_gate_inp.weight": "router.proj.weight",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
    },
    "gpt_oss": {"ffn_gate_inp": "mlp.router"},
    "granitemoe.*": {
        "ffn_gate_inp": "block_sparse_moe.router",
        "experts": "block_sparse_moe.experts",
        "shared_in": "shared_mlp.input_linear",
        "shared_out": "shared_mlp.output_linear",
        **{f"ssm_{x}": f"mamba.{x}_proj" for x in ("in", "out")},
        **{f"ssm_{x}": f"mamba.{x}" for x in ("conv1d", "norm")},
        "ssm_a": "mamba.A_log",
        "ssm_d": "mamba.D",
        "ssm_dt.bias": "mamba.dt_bias",
    },
    "lfm2.*": {
        "attn_norm": "operator_norm",
        "attn_output": "self_attn.out_proj",
        **{f"attn_{x}_norm": f"self_attn.{x}_layernorm" for x in "qk"},
        "shortconv": "conv",
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
        "ffn_gate_inp": "feed_forward.gate",
        "experts": "feed_forward.experts",
        "exp_probs_b.bias": "feed_forward.expert_bias",
    },
    "qwen3_next|qwen3_5.*": {
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_in": "linear_attn.in_proj_qkvz",
        "ssm_ba": "linear_attn.in_proj_ba",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        **{f"ssm_{x}": f"linear_attn.{x}" for x in ("conv1d", "norm")},
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_out": "linear_attn.out_proj",
        **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    },
}


def transformers_name(name: str, model_type: str) -> str:
    """Translate a tensor's name, or raise a `ValueError` if the model has no use for it."""
    prefix, names, own = "", _OUTSIDE_LAYERS, name
    if in_layer := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
        family = next((each for types, each in _BY_MODEL_TYPE.items() if re.fullmatch(types, model_type)), {})
        prefix, names, own = f"model.layers.{in_layer[1]}.", _USUAL | family, in_layer[2]
    parts = own.split(".")
    for length in (2, 1):
        if (start := ".".join(parts[:length])) in names:
            return prefix + names[start] + own.removeprefix(start)
    raise ValueError(f"its tensor {name} would go unused")
