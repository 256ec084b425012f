"""Undoes what llama.cpp's converter did to a model's tensors: renaming, splitting, joining and reordering.

A quantised matrix is never changed, only described as rows in the files and an order to put them in.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, ReaderTensor
from numpy.typing import NDArray

from app.sources.gguf.names import transformers_name

Order = NDArray[np.int64]
FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_PLAIN_TYPES = FLOAT_TYPES | {GGMLQuantizationType.I32: torch.int32}
# In these families, llama.cpp's RoPE pairs adjacent features, and transformers' pairs a head's two halves.
_INTERLEAVED_ROPE = re.compile("llama|mistral|mixtral|ministral3|smollm3|granite.*")
_DELTA_NET = re.compile("qwen3_next|qwen3_5.*")


class _Rows(NamedTuple):
    """Consecutive rows of a tensor in a file."""

    file: str
    offset: int
    type: GGMLQuantizationType
    data: NDArray[np.uint8]  # [rows, bytes]

    def floats(self) -> torch.Tensor:
        if self.type in _PLAIN_TYPES:
            return torch.from_numpy(np.array(self.data)).view(_PLAIN_TYPES[self.type])
        return torch.from_numpy(gguf.dequantize(self.data, self.type))


@dataclass(frozen=True)
class GgufMatrix:
    """A tensor as a matrix that has not been read. A vector is one column, and a stack is one tall matrix."""

    pieces: list[_Rows]
    columns: int
    row_order: Order | None = None  # the rows to take
    column_order: Order | None = None

    @classmethod
    def of(cls, tensor: ReaderTensor, file: str) -> Self:
        columns = int(tensor.shape[0]) if len(tensor.shape) > 1 else 1
        data = tensor.data.view(np.uint8).reshape(int(tensor.n_elements) // columns, -1)
        return cls([_Rows(file, int(tensor.data_offset), tensor.tensor_type, data)], columns)

    def __len__(self) -> int:
        return sum(len(piece.data) for piece in self.pieces)

    def __add__(self, below: Self) -> Self:
        return replace(self, pieces=self.pieces + below.pieces)

    def rows(self, start: int, end: int) -> Self:
        [piece] = self.pieces
        offset = piece.offset + start * piece.data.shape[1]
        return replace(self, pieces=[piece._replace(offset=offset, data=piece.data[start:end])])

    def split(self, count: int) -> list[Self]:
        return [
            self.rows(len(self) * index // count, len(self) * (index + 1) // count) for index in range(count)
        ]

    @property
    def is_quantized(self) -> bool:
        return any(piece.type not in _PLAIN_TYPES for piece in self.pieces)

    def floats(self) -> torch.Tensor:
        values = torch.cat([piece.floats() for piece in self.pieces])
        values = values if self.row_order is None else values[self.row_order]
        return values if self.column_order is None else values[:, self.column_order]

    def index_entry(self) -> dict[str, Any]:
        pieces = [
            [each.file, each.offset, each.data.nbytes, each.type.name, len(each.data)] for each in self.pieces
        ]
        orders = {"row_order": self.row_order, "column_order": self.column_order}
        given = {key: order.tolist() for key, order in orders.items() if order is not None}
        return {"pieces": pieces, "shape": [len(self), self.columns], **given}


def undo_rope_order(name: str, matrix: GgufMatrix, config: Any) -> GgufMatrix:
    """Put the rows of each query head and key head back in transformers' order."""
    module = name.split(".")[-2] if "." in name else name
    if module not in ("attn_q", "attn_k") or not _INTERLEAVED_ROPE.fullmatch(config.model_type):
        return matrix
    heads = config.num_attention_heads if module == "attn_q" else config.num_key_value_heads
    return replace(matrix, row_order=np.arange(len(matrix)).reshape(heads, -1, 2).swapaxes(1, 2).flatten())


def transformers_tensors(
    matrices: dict[str, GgufMatrix], config: Any
) -> Iterator[tuple[str, GgufMatrix | torch.Tensor]]:
    """Yield a native model's tensors by their names in transformers: floats, or else where they lie."""
    layers: dict[str, dict[str, GgufMatrix]] = {}
    for name, matrix in matrices.items():
        prefix, own = re.findall(r"(blk\.\d+\.|)(.*)", name)[0]
        layers.setdefault(prefix, {})[own] = undo_rope_order(name, matrix, config)
    for prefix, layer in layers.items():
        if "ssm_out.weight" in layer and _DELTA_NET.fullmatch(config.model_type):
            _restore_delta_net(layer, config)
        if config.model_type in ("granitemoehybrid", "granitemoeshared"):
            _join_shared_mlp(layer)
        if "attn_k_b.weight" in layer:
            name = transformers_name(f"{prefix}attn_kv_b.weight", config.model_type)
            yield name, _join_latent_projection(layer, config)
        for own, matrix in _split_experts(layer, config):
            name = transformers_name(prefix + own, config.model_type)
            yield name, matrix if matrix.is_quantized else _restore_floats(name, matrix.floats(), config)


def _restore_floats(name: str, values: torch.Tensor, config: Any) -> torch.Tensor:
    if name.endswith(("conv1d.weight", "conv.conv.weight")):
        return values[:, None]
    if name.endswith("shared_expert_gate.weight"):
        return values.view(1, -1)
    if name.endswith(("position_bias", "tid2eid")):
        return values
    if name.endswith("A_log"):
        return values.flatten().float().neg().log()
    if name.endswith("norm.weight") and _DELTA_NET.fullmatch(config.model_type) and "linear_attn" not in name:
        return values.flatten().float() - 1
    return values.flatten() if values.shape[1] == 1 or name.endswith(("bias", "norm.weight")) else values


def _split_experts(layer: dict[str, GgufMatrix], config: Any) -> Iterator[tuple[str, GgufMatrix]]:
    """Yield a layer's tensors, with each stack of experts as a module for each."""
    for name, matrix in layer.items():
        if not (stack := re.fullmatch(r"ffn_(\w+)_exps\.(weight|bias)", name)):
            yield name, matrix
            continue
        count = getattr(config, "num_experts", None) or config.num_local_experts
        for expert, own in enumerate(matrix.split(count)):
            modules = stack[1].split("_")  # `gate_up` is two
            for module, part in zip(modules, own.split(len(modules)), strict=True):
                yield f"experts.{expert}.{module}_proj.{stack[2]}", part


def _join_shared_mlp(layer: dict[str, GgufMatrix]) -> None:
    for suffix in ("_shexp", ""):  # the second is that of a model without experts
        if f"ffn_gate{suffix}.weight" in layer:
            layer["shared_in.weight"] = layer.pop(f"ffn_gate{suffix}.weight") + layer.pop(
                f"ffn_up{suffix}.weight"
            )
            layer["shared_out.weight"] = layer.pop(f"ffn_down{suffix}.weight")


def _join_latent_projection(layer: dict[str, GgufMatrix], config: Any) -> torch.Tensor:
    """Return `kv_b_proj`, which a file has as its two halves, the first of them transposed."""
    keys, values = (
        layer.pop(f"attn_{x}_b.weight").floats().unflatten(0, (config.num_attention_heads, -1)) for x in "kv"
    )
    return torch.cat([keys.mT, values], dim=1).flatten(0, 1)


def _restore_delta_net(layer: dict[str, GgufMatrix], config: Any) -> None:
    key_heads = config.linear_num_key_heads
    heads = config.linear_num_value_heads
    value_dim = config.linear_value_head_dim
    key_size, value_size = key_heads * config.linear_key_head_dim, heads * value_dim
    qkv_size = 2 * key_size + value_size
    if fused := layer.pop("attn_qkv_gate.weight", None):
        layer["attn_qkv.weight"] = fused.rows(0, qkv_size)
        layer["attn_gate.weight"] = fused.rows(qkv_size, len(fused))
    if fused := layer.pop("ssm_beta_alpha.weight", None):
        layer["ssm_beta.weight"], layer["ssm_alpha.weight"] = fused.split(2)

    if config.model_type == "qwen3_next":  # each key head's q, k, v and z lay together
        if "attn_qkv.weight" in layer:
            parts = np.split(np.arange(qkv_size + value_size), [key_size, 2 * key_size, qkv_size])
            order = np.hstack([part.reshape(key_heads, -1) for part in parts]).flatten()
            layer["ssm_in.weight"] = replace(
                layer.pop("attn_qkv.weight") + layer.pop("attn_gate.weight"), row_order=order
            )
        return
    if heads <= key_heads:
        return
    # transformers groups Qwen3.5's value heads by key head, and a GGUF file interleaves them.
    by_head = np.arange(heads).reshape(-1, key_heads).T.flatten()
    by_feature = np.arange(value_size).reshape(heads, -1)[by_head].flatten()
    after_keys = np.concatenate([np.arange(2 * key_size), 2 * key_size + by_feature])
    orders = dict.fromkeys(["ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight"], by_head)
    orders |= {"attn_gate.weight": by_feature, "attn_qkv.weight": after_keys, "ssm_conv1d.weight": after_keys}
    for name, order in orders.items():
        layer[name] = replace(layer[name], row_order=order)
    layer["ssm_out.weight"] = replace(layer["ssm_out.weight"], column_order=by_feature)
