"""The names that transformers gives to the tensors of an `mmproj` file."""

import re
from typing import NamedTuple


class _Names(NamedTuple):
    """One kind of tower's modules, by llama.cpp's names."""

    layers: str
    in_layer: dict[str, str]
    others: dict[str, str]


def _under(prefix: str, names: dict[str, str]) -> dict[str, str]:
    return {theirs: f"{prefix}.{ours}" for theirs, ours in names.items()}


_QKV = {f"attn_{each}": f"{each}_proj" for each in "qkv"}
_GATED = {f"ffn_{each}": f"{each}_proj" for each in ("gate", "up", "down")}
_SIGLIP_LAYER = _under("self_attn", _QKV | {"attn_out": "out_proj"}) | {
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_SIGLIP = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
}
_GEMMA4_LINEAR = _under("self_attn", _QKV | {"attn_out": "o_proj"}) | _under("mlp", _GATED)
_TOWERS = {
    "idefics3": _Names(
        "vision_model.encoder.layers",
        _SIGLIP_LAYER,
        _under("vision_model", _SIGLIP) | {"mm.model.fc": "connector.modality_projection.proj"},
    ),
    "gemma3": _Names(
        "vision_tower.encoder.layers",
        _SIGLIP_LAYER,
        _under("vision_tower", _SIGLIP)
        | {
            "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
            "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
        },
    ),
    "gemma4v": _Names(
        "vision_tower.encoder.layers",
        {f"{theirs}.weight": f"{ours}.linear.weight" for theirs, ours in _GEMMA4_LINEAR.items()}
        | _GEMMA4_LINEAR
        | {
            "attn_q_norm": "self_attn.q_norm",
            "attn_k_norm": "self_attn.k_norm",
            "ln1": "input_layernorm",
            "attn_post_norm": "post_attention_layernorm",
            "ln2": "pre_feedforward_layernorm",
            "ffn_post_norm": "post_feedforward_layernorm",
        },
        {
            "v.patch_embd": "vision_tower.patch_embedder.input_proj",
            "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
            "v.std_bias": "vision_tower.std_bias",
            "v.std_scale": "vision_tower.std_scale",
            "mm.input_projection": "embed_vision.embedding_projection",
        },
    ),
    "pixtral": _Names(
        "vision_tower.transformer.layers",
        _under("attention", _QKV | {"attn_out": "o_proj"})
        | _under("feed_forward", _GATED)
        | {"ln1": "attention_norm", "ln2": "ffn_norm"},
        {"v.patch_embd": "vision_tower.patch_conv", "v.pre_ln": "vision_tower.ln_pre"}
        | _under(
            "multi_modal_projector",
            {
                "mm.1": "linear_1",
                "mm.2": "linear_2",
                "mm.input_norm": "norm",
                "mm.patch_merger": "patch_merger.merging_layer",
            },
        ),
    ),
    "qwen3vl_merger": _Names(
        "visual.blocks",
        {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"}
        | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
        _under("visual", {"v.patch_embd": "patch_embed.proj", "v.position_embd": "pos_embed"})
        | _under("visual.merger", {"v.post_ln": "norm", "mm.0": "linear_fc1", "mm.2": "linear_fc2"})
        | {"v.deepstack": "visual.deepstack_merger_list"},
    ),
}


def tower_name(name: str, projector: str) -> str:
    """Return a tensor's name in transformers, or raise a ValueError."""
    names = _TOWERS[projector]
    prefix, table, rest = "model.", names.others, name
    if layer := re.fullmatch(r"v\.blk\.(\d+)\.(.*)", name):
        prefix, table, rest = f"model.{names.layers}.{layer[1]}.", names.in_layer, layer[2]
    elif name.startswith("v.deepstack."):
        rest = name.replace(".fc", ".linear_fc")
    for theirs, ours in table.items():
        if f"{rest}.".startswith(f"{theirs}."):
            return prefix + ours + rest.removeprefix(theirs)
    raise ValueError(f"its tensor {name} would go unused")
