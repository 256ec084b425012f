"""The native decoder, for models of the Llama shape."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from app.errors import LoadError
from app.generation.checkpoint import Tensors
from app.kernels.interface import Attention, Kernels, KvCache, Matrix, Span, Vector

Logits = NDArray[np.float32]  # [rows, vocabulary]

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change with the length of the sequence


@dataclass(frozen=True)
class Projection:
    """Where one of the checkpoint's linear layers lies within our fused matrices."""

    site: int
    column: int
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Layer:
    attention_norm: Vector
    qkv: Matrix
    cache: KvCache
    out: Matrix
    mlp_norm: Vector
    gate_up: Matrix
    down: Matrix


class Decoder:
    def __init__(
        self, config: PreTrainedConfig, tensors: Tensors, kernels: Kernels, positions: int, blocks: int
    ) -> None:
        self.kernels = kernels
        self.vocab_size: int = config.vocab_size
        self.projections: dict[str, Projection] = {}  # by module name, as adapters know them
        self.sites = 1
        self._hidden_size: int = config.hidden_size
        self._eps = float(config.rms_norm_eps)

        rotary = _rotary_table(config, positions)
        self._layers = [
            self._load_layer(config, tensors, index, rotary, blocks)
            for index in range(config.num_hidden_layers)
        ]
        self._norm = kernels.vector(tensors.take("model.norm.weight", config.hidden_size))
        shape = config.vocab_size, config.hidden_size
        self._embedding = self._head = kernels.matrix(tensors.take("model.embed_tokens.weight", *shape))
        if "lm_head.weight" in tensors or not config.tie_word_embeddings:
            self._head = kernels.matrix(tensors.take("lm_head.weight", *shape))
        tensors.refuse_leftovers()

    @property
    def weights(self) -> int:
        """How many a step reads."""
        layers = sum(projection.inputs * projection.outputs for projection in self.projections.values())
        return layers + self.vocab_size * self._hidden_size

    def forward(self, tokens: Sequence[int], spans: Sequence[Span], wanted: list[int]) -> Logits:
        """Run the packed `tokens` of all `spans`, and return the logits of the `wanted` rows."""
        k, plan = self.kernels, self.kernels.plan(spans)
        x = k.embed(self._embedding, tokens)
        for layer in self._layers:
            qkv = k.linear(k.rms_norm(x, layer.attention_norm, self._eps), layer.qkv, plan)
            x = k.linear(k.attend(qkv, layer.cache, plan), layer.out, plan, add_to=x)
            gate_up = k.linear(k.rms_norm(x, layer.mlp_norm, self._eps), layer.gate_up, plan)
            x = k.linear(k.swiglu(gate_up), layer.down, plan, add_to=x)
        if not wanted:
            return np.empty((0, self.vocab_size), np.float32)
        return k.to_numpy(k.linear(k.rms_norm(x[wanted], self._norm, self._eps), self._head, plan))

    def _load_layer(
        self, config: PreTrainedConfig, tensors: Tensors, index: int, rotary: torch.Tensor, blocks: int
    ) -> Layer:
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
        attention = Attention(heads, kv_heads, dim, rotary, _window(config, index), qk_norm, self._eps)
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
            cache=self.kernels.kv_cache(attention, blocks),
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


def check_supported(config: PreTrainedConfig) -> None:
    """Refuse a model that this decoder would not compute exactly."""
    if config.model_type not in ARCHITECTURES:
        raise LoadError(f"The architecture '{config.model_type}' is not one of {', '.join(ARCHITECTURES)}.")
    rope = config.rope_parameters
    for unsupported, feature in [
        (getattr(config, "quantization_config", None), "a quantised checkpoint"),
        ("AutoModelForCausalLM" in getattr(config, "auto_map", {}), "a model with its own code"),
        (config.hidden_act != "silu", f"the activation '{config.hidden_act}'"),
        (rope["rope_type"] not in ROPE_TYPES, f"the rotary scaling '{rope['rope_type']}'"),
        (rope.get("partial_rotary_factor", 1) != 1, "partial rotary embeddings"),
    ]:
        if unsupported:
            raise LoadError(f"Cannot serve {feature} exactly.")


def kv_values_per_token(config: PreTrainedConfig) -> int:
    return int(2 * config.num_hidden_layers * config.num_key_value_heads * _head_dim(config))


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
