"""The native decoder, for models of the Llama shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from app.generation.checkpoint import Tensors
from app.generation.decoder import Logits, Projection
from app.kernels.interface import Attention, Kernels, KvCache, Matrix, Span, Vector

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change with the length of the sequence


def is_llama_shaped(config: PreTrainedConfig) -> bool:
    return (
        config.model_type in ARCHITECTURES
        and config.hidden_act == "silu"
        and config.rope_parameters["rope_type"] in ROPE_TYPES
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
    )


@dataclass(frozen=True)
class Layer:
    attention_norm: Vector
    qkv: Matrix
    attention: Attention
    out: Matrix
    mlp_norm: Vector
    gate_up: Matrix
    down: Matrix


class NativeDecoder:
    def __init__(self, config: PreTrainedConfig, tensors: Tensors, kernels: Kernels) -> None:
        self.kernels = kernels
        self.vocab_size: int = config.vocab_size
        self.positions: int = config.max_position_embeddings
        self.projections: dict[str, Projection] = {}
        self.sites = 1
        self.embedding_name, self.head_name = "model.embed_tokens", "lm_head"
        self._config = config
        self._eps = float(config.rms_norm_eps)
        self.caches: list[KvCache] = []

        self._layers = [self._load_layer(config, tensors, index) for index in range(config.num_hidden_layers)]
        self._norm = kernels.vector(tensors.take("model.norm.weight", config.hidden_size))
        shape = config.vocab_size, config.hidden_size
        self._embedding = self._head = kernels.matrix(tensors.take("model.embed_tokens.weight", *shape))
        if "lm_head.weight" in tensors or not config.tie_word_embeddings:
            self._head = kernels.matrix(tensors.take("lm_head.weight", *shape))
        tensors.refuse_leftovers()

        self.kv_values_per_token = sum(layer.attention.kv_values_per_token for layer in self._layers)
        self.weights = math.prod(shape) + sum(each.weights for each in self.projections.values())

    def allocate(self, positions: int, blocks: int) -> None:
        rotary = _rotary_table(self._config, positions)
        self.caches = [
            self.kernels.kv_cache(replace(layer.attention, rotary=rotary), blocks) for layer in self._layers
        ]

    def forward(self, tokens: Sequence[int], spans: Sequence[Span], wanted: list[int]) -> Logits:
        k, plan = self.kernels, self.kernels.plan(spans)
        x = k.embed(self._embedding, tokens)
        for layer, cache in zip(self._layers, self.caches, strict=True):
            qkv = k.linear(k.rms_norm(x, layer.attention_norm, self._eps), layer.qkv, plan)
            x = k.linear(k.attend(qkv, cache, plan), layer.out, plan, add_to=x)
            gate_up = k.linear(k.rms_norm(x, layer.mlp_norm, self._eps), layer.gate_up, plan)
            x = k.linear(k.swiglu(gate_up), layer.down, plan, add_to=x)
        if not wanted:
            return np.empty((0, self.vocab_size), np.float32)
        return k.to_numpy(k.linear(k.rms_norm(x[wanted], self._norm, self._eps), self._head, plan))

    def _load_layer(self, config: PreTrainedConfig, tensors: Tensors, index: int) -> Layer:
        prefix, hidden, inner = f"model.layers.{index}", config.hidden_size, config.intermediate_size
        heads, kv_heads, dim = config.num_attention_heads, config.num_key_value_heads, _head_dim(config)
        out_bias, mlp_bias = getattr(config, "attention_bias", False), getattr(config, "mlp_bias", False)
        qkv_bias = out_bias or config.model_type == "qwen2"

        def norm(name: str) -> Vector:
            return self.kernels.vector(tensors.take(f"{prefix}.{name}.weight", hidden))

        def fuse(parent: str, inputs: int, biased: bool, **outputs: int) -> Matrix:
            sizes = {f"{prefix}.{parent}.{name}": size for name, size in outputs.items()}
            return self._fuse(tensors, inputs, sizes, biased)

        qk_norm = None
        if config.model_type == "qwen3":
            qk_norm = torch.stack([tensors.take(f"{prefix}.self_attn.{x}_norm.weight", dim) for x in "qk"])
        return Layer(
            attention_norm=norm("input_layernorm"),
            qkv=fuse(
                "self_attn",
                hidden,
                qkv_bias,
                q_proj=heads * dim,
                k_proj=kv_heads * dim,
                v_proj=kv_heads * dim,
            ),
            attention=Attention(heads, kv_heads, dim, None, _window(config, index), qk_norm, self._eps),
            out=fuse("self_attn", heads * dim, out_bias, o_proj=hidden),
            mlp_norm=norm("post_attention_layernorm"),
            gate_up=fuse("mlp", hidden, mlp_bias, gate_proj=inner, up_proj=inner),
            down=fuse("mlp", inner, mlp_bias, down_proj=hidden),
        )

    def _fuse(self, tensors: Tensors, inputs: int, sizes: dict[str, int], biased: bool) -> Matrix:
        """Layers that read the same input, as one matrix."""
        site, column = self.sites, 0
        self.sites += 1
        for name, outputs in sizes.items():
            self.projections[name] = Projection(site, column, inputs, outputs)
            column += outputs
        weight = torch.cat([tensors.take(f"{name}.weight", size, inputs) for name, size in sizes.items()])
        bias = (
            torch.cat([tensors.take(f"{name}.bias", size) for name, size in sizes.items()])
            if biased
            else None
        )
        return self.kernels.matrix(weight, bias, site)


def _head_dim(config: PreTrainedConfig) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _window(config: PreTrainedConfig, layer: int) -> int | None:
    slides = config.model_type == "mistral" or (
        config.model_type != "llama" and config.layer_types[layer] == "sliding_attention"
    )
    return config.sliding_window if slides else None


def _rotary_table(config: PreTrainedConfig, positions: int) -> torch.Tensor:
    rope, dim = config.rope_parameters, _head_dim(config)
    if rope["rope_type"] == "default":
        frequencies, scale = 1 / rope["rope_theta"] ** (torch.arange(0, dim, 2) / dim), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    angles = torch.arange(positions)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1) * scale
