"""Converts an `mmproj` file into the vision tower of a converted GGUF model, in a folder of its own."""

import copy
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, PreTrainedConfig

from app.sources.gguf.header import Fields, GgufHeader
from app.sources.gguf.mmproj_names import tower_name
from app.sources.gguf.tensors import GgufMatrix
from app.sources.model_config import GGUF_INDEX, TOWER_FOLDER
from app.sources.tokenizer_files import PROCESSOR_CONFIG

_LINK = "mmproj.gguf"
# An audio tower, and a copy of a row of the text model's embedding.
_NOT_OF_THE_TOWER = re.compile(r"a\.|mm\.a\.|v\.token_embd\.")


class _Files(NamedTuple):
    """What the config of a multimodal model is made from."""

    header: GgufHeader  # of the `mmproj` file
    shapes: dict[str, list[int]]  # of its tensors, as torch has them
    text: Any  # the text model's config
    tokens: list[str]

    def token_id(self, *candidates: str) -> int:
        for token in candidates:
            if token in self.tokens:
                return self.tokens.index(token)
        raise ValueError(f"the model's vocabulary lacks {candidates[0]}")

    def tower(self) -> Fields:
        """Return the settings that all towers have."""
        return {
            "hidden_size": self.header["vision.embedding_length"],
            "intermediate_size": self.header["vision.feed_forward_length"],
            "num_hidden_layers": self.header["vision.block_count"],
            "num_attention_heads": self.header["vision.attention.head_count"],
            "patch_size": self.header["vision.patch_size"],
        }

    def siglip(self) -> Fields:
        eps = float(f"{self.header['vision.attention.layer_norm_epsilon']:.6g}")
        return self.tower() | {"image_size": self.header["vision.image_size"], "layer_norm_eps": eps}


# Each returns the fields of the model's config, its image processor's settings, and its processor's.
Settings = tuple[Fields, Fields, Fields]


def _idefics3(files: _Files) -> Settings:
    tower, scale = files.siglip(), files.header["vision.projector.scale_factor"]
    side = tower["image_size"]
    longest = files.header.get("vision.preproc_image_size", 4 * side)
    config = {"model_type": "idefics3", "vision_config": tower, "scale_factor": scale}
    return (
        config | {"image_token_id": files.token_id("<image>")},
        {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": side}},
        {"image_seq_len": (side // tower["patch_size"] // scale) ** 2},
    )


def _gemma3(files: _Files) -> Settings:
    tower = files.siglip() | {"vision_use_head": False}
    side = tower["image_size"]
    count = (side // tower["patch_size"] // files.header.get("vision.projector.scale_factor", 4)) ** 2
    tokens = {
        "boi_token_index": files.token_id("<start_of_image>"),
        "eoi_token_index": files.token_id("<end_of_image>"),
        "image_token_index": files.token_id("<image_soft_token>", "<pad>"),  # some files end just before it
    }
    config = {"model_type": "gemma3", "vision_config": tower, "mm_tokens_per_image": count}
    return config | tokens, {"size": {"height": side, "width": side}}, {"image_seq_length": count}


def _gemma4(files: _Files) -> Settings:
    [head_dim] = files.shapes["v.blk.0.attn_q_norm.weight"]
    tower = files.tower() | {
        "head_dim": head_dim,
        "num_key_value_heads": files.shapes["v.blk.0.attn_k.weight"][0] // head_dim,
        "position_embedding_size": files.shapes["v.position_embd.weight"][1],
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in files.shapes,
        "standardize": "v.std_bias" in files.shapes,
    }
    # No file records this. The small models, which have an embedding for each layer, are wholly causal.
    files.text.use_bidirectional_attention = None if files.text.hidden_size_per_layer_input else "vision"
    names = {"boi_token_id": "<|image>", "eoi_token_id": "<image|>", "image_token_id": "<|image|>"}
    tokens = {key: files.token_id(token) for key, token in names.items()}
    return {"model_type": "gemma4", "vision_config": tower} | tokens, {"patch_size": tower["patch_size"]}, {}


def _mistral3(files: _Files) -> Settings:
    header = files.header
    activation = "silu" if header.get("use_silu") else "gelu"
    tower = files.tower() | {
        "model_type": "pixtral",
        "image_size": header["vision.image_size"],
        "hidden_act": activation,
    }
    config = {
        "model_type": "mistral3",
        "vision_config": tower,
        "spatial_merge_size": header["vision.spatial_merge_size"],
        "multimodal_projector_bias": "mm.1.bias" in files.shapes,
        "image_token_index": files.token_id("[IMG]"),
    }
    return config, {"size": {"longest_edge": tower["image_size"]}}, {}


def _qwen(files: _Files) -> Settings:
    header, tower = files.header, files.tower()
    tower |= {
        "depth": tower.pop("num_hidden_layers"),
        "num_heads": tower.pop("num_attention_heads"),
        "out_hidden_size": files.text.hidden_size,
        "spatial_merge_size": header.get("vision.spatial_merge_size", 2),
        "num_position_embeddings": files.shapes["v.position_embd.weight"][0],
    }
    if layers := _deepstack_layers(files.shapes):
        tower["deepstack_visual_indexes"] = layers
    config = {"model_type": files.text.model_type.removesuffix("_text"), "vision_config": tower}
    # The file has no limits on an image's pixels, so these are the ones that Qwen publishes.
    size = {"shortest_edge": 2**16, "longest_edge": 2**24}
    processor = {"size": size, "patch_size": tower["patch_size"], "merge_size": tower["spatial_merge_size"]}
    return config | {"image_token_id": files.token_id("<|image_pad|>")}, processor, {}


def _deepstack_layers(names: Iterable[str]) -> list[int]:
    return sorted({int(name.split(".")[2]) for name in names if name.startswith("v.deepstack.")})


_PROJECTORS: dict[str, Callable[[_Files], Settings]] = {
    "gemma3": _gemma3,
    "gemma4v": _gemma4,
    "idefics3": _idefics3,
    "pixtral": _mistral3,
    "qwen3vl_merger": _qwen,
}


def convert(file: Path, model: GgufHeader, text: PreTrainedConfig, folder: Path) -> None:
    """Add a tower to the folder of a converted model, or raise a ValueError and leave that as it is."""
    header = GgufHeader(file)
    kind = header.get("vision.projector_type") or header.get("projector_type")
    if kind not in _PROJECTORS:
        raise ValueError(f"its projector '{kind}' is not one of {', '.join(_PROJECTORS)}")
    if header["vision.projection_dim"] != text.hidden_size:
        raise ValueError("it is for a model of another size")
    saved = [each for each in gguf.GGUFReader(file).tensors if not _NOT_OF_THE_TOWER.match(each.name)]
    shapes = {each.name: each.shape.tolist()[::-1] for each in saved}
    files = _Files(header, shapes, copy.deepcopy(text), model.tokenizer("tokens"))
    fields, image_processor, processor = _PROJECTORS[kind](files)
    if kind != "gemma4v":  # whose tower scales the pixels itself
        image_processor |= {key: header[f"vision.{key}"] for key in ("image_mean", "image_std")}
    config = AutoConfig.for_model(text_config=files.text.to_dict(), **fields)
    tensors = _tower_tensors({each.name: GgufMatrix.of(each, _LINK) for each in saved}, shapes, kind, config)

    (tower := folder / TOWER_FOLDER).mkdir()
    if index := {name: each.index_entry() for name, each in tensors.items() if isinstance(each, GgufMatrix)}:
        config.quantization_config = {"quant_method": "gguf"}
        (tower / GGUF_INDEX).write_text(json.dumps(index))
        (tower / _LINK).symlink_to(file.resolve())
    floats = {name: each.contiguous() for name, each in tensors.items() if isinstance(each, torch.Tensor)}
    save_file(floats, tower / "model.safetensors", {"format": "pt"})
    config.save_pretrained(tower)
    (folder / PROCESSOR_CONFIG).write_text(json.dumps(processor | {"image_processor": image_processor}))


def _tower_tensors(
    matrices: dict[str, GgufMatrix], shapes: dict[str, list[int]], kind: str, config: Any
) -> dict[str, GgufMatrix | torch.Tensor]:
    """Return the tensors by their names in transformers: floats, or else where a quantised matrix lies."""
    tower, tensors = config.vision_config, dict[str, GgufMatrix | torch.Tensor]()
    is_swapped = shapes["v.blk.0.ffn_up.weight"][0] != tower.intermediate_size  # as in the first files
    deepstack = _deepstack_layers(shapes)
    for name, matrix in matrices.items():
        if kind == "pixtral" and re.search(r"attn_[qk]\.", name):  # llama.cpp's RoPE pairs adjacent features
            order = np.arange(len(matrix)).reshape(tower.num_attention_heads, -1, 2)
            matrix = replace(matrix, row_order=order.swapaxes(1, 2).flatten())
        own = (
            re.sub("ffn_(up|down)", lambda m: "ffn_down" if m[1] == "up" else "ffn_up", name)
            if is_swapped
            else name
        )
        own = re.sub(r"(?<=^v\.deepstack\.)\d+", lambda layer: str(deepstack.index(int(layer[0]))), own)
        own = tower_name(own, kind)
        is_linear = len(shapes[name]) == 2 and own.endswith(".weight") and "position_embd" not in name
        tensors[own] = matrix if matrix.is_quantized and is_linear else matrix.floats().reshape(shapes[name])
    return _restore_floats(tensors, kind)


def _restore_floats(tensors: dict[str, Any], kind: str) -> dict[str, GgufMatrix | torch.Tensor]:
    """Undo what llama.cpp's converter does to the values and the shapes of a few tensors."""
    if kind == "gemma3":
        name = "model.multi_modal_projector.mm_soft_emb_norm.weight"
        tensors[name] = tensors[name].float() - 1
    elif kind == "gemma4v":
        name = "model.vision_tower.patch_embedder.input_proj.weight"
        tensors[name] = tensors[name].permute(0, 2, 3, 1).flatten(1)
        tensors |= {name: each.squeeze() for name, each in tensors.items() if name.endswith(("_min", "_max"))}
    elif kind == "qwen3vl_merger":  # it has a convolution for each of two frames
        name = "model.visual.patch_embed.proj.weight"
        tensors[name] = torch.stack([tensors[name], tensors.pop(f"{name}.1")], dim=2)
    return tensors
