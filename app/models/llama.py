"""The native decoder, for models of the Llama shape."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from app.kernels.interface import Attention, Kernels, KvCache, Plan, Rows, Span
from app.models.checkpoint import Tensors, attention_shape
from app.models.interface import Decoder, Modules, Projection
from app.models.layers import Batch, Linear, Norm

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
    attention_norm: Norm
    qkv: Linear
    qk_norms: dict[str, torch.Tensor]
    attention: Attention
    out: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


class NativeDecoder(Decoder):
    """A whole model, or some of its `layers`. The embedding goes with the first, the head with the last."""

    def __init__(
        self, config: PreTrainedConfig, tensors: Tensors, kernels: Kernels, layers: range | None = None
    ) -> None:
        layers = layers or range(config.num_hidden_layers)
        self.is_first, self.is_last = layers.start == 0, layers.stop == config.num_hidden_layers
        self.kernels = kernels
        self.vocab_size: int = config.vocab_size
        self.positions: int = config.max_position_embeddings
        self.caches: list[KvCache] = []
        self._config = config
        self._eps = float(config.rms_norm_eps)
        self._projections: list[Projection] = []
        self._parameters: dict[str, torch.Tensor] = {}

        self._layers = [self._load_layer(config, tensors, index) for index in layers]
        elsewhere = self._elsewhere(layers)
        self._norm = self._load_norm(tensors, "model.norm.weight") if self.is_last else None
        self.modules = Modules(
            *self._load_vocabulary(tensors), self._projections, self._parameters, elsewhere=elsewhere
        )
        tensors.refuse_leftovers(elsewhere)

        self.kv_values_per_token = sum(layer.attention.kv_values_per_token for layer in self._layers)
        self.weights = sum(each.weights for each in [self.modules.head] * self.is_last + self._projections)

    def allocate(self, positions: int, blocks: int) -> None:
        rotary = _rotary_table(self._config, positions).to(self.kernels.device)
        self.caches = [
            self.kernels.kv_cache(replace(layer.attention, rotary=rotary), blocks) for layer in self._layers
        ]
        self._stack = list(zip(self._layers, self.caches, strict=True))
        uncorrected = partial(_run_uncorrected, self.kernels, self._stack)
        self._recorded = self.kernels.record(uncorrected, self._config.hidden_size, positions)

    def compute(
        self, tokens: Sequence[int], spans: Sequence[Span], wanted: list[int], hidden: Rows | None = None
    ) -> Rows:
        """Without the last layer it returns every row's activations: the `hidden` of the layers after it."""
        k, batch = self.kernels, Batch(self.kernels, spans, wanted)
        x = batch.embed(self.modules.embedding, tokens) if hidden is None else hidden
        x = _run(k, self._stack, x, batch) if batch.corrected else self._recorded(x, batch.plan)
        if self._norm is None:
            return x
        return batch.logits(k.take(batch.rms_norm(x, self._norm), wanted), self.modules.head)

    def _elsewhere(self, layers: range) -> frozenset[str]:
        own = [*(each.name for each in self._projections), *self._parameters]
        parts = {name.removesuffix(".weight").split(".", 3)[3] for name in own}  # after `model.layers.N.`
        others = [index for index in range(self._config.num_hidden_layers) if index not in layers]
        names = [f"model.layers.{index}.{part}" for index in others for part in parts]
        names += [] if self.is_first else ["model.embed_tokens"]
        names += [] if self.is_last else ["model.norm", "lm_head"]
        return frozenset(names)

    def _load_vocabulary(self, tensors: Tensors) -> tuple[Projection, Projection, bool]:
        """The embedding, the head, and whether they are one. A tensor is read only where it is used."""
        hidden, tied = self._config.hidden_size, self._config.tie_word_embeddings
        table = weight = tensors.take("model.embed_tokens.weight", self.vocab_size, hidden)
        if "lm_head.weight" in tensors or not tied:
            weight = tensors.take("lm_head.weight", self.vocab_size, hidden)
            tied = tied and torch.equal(weight, table)
        embedding = Projection("model.embed_tokens", None, hidden, self.vocab_size)
        head = replace(embedding, name="lm_head")
        if self.is_first:
            embedding = replace(embedding, matrix=self.kernels.matrix(table))
        if self.is_last:
            shared = tied and self.is_first
            head = replace(head, matrix=embedding.matrix if shared else self.kernels.matrix(weight))
        return embedding, head, tied

    def _load_layer(self, config: PreTrainedConfig, tensors: Tensors, index: int) -> Layer:
        prefix, hidden, inner = f"model.layers.{index}", config.hidden_size, config.intermediate_size
        shape = attention_shape(config)
        heads, kv_heads, dim = shape.heads, shape.kv_heads, shape.head_dim
        out_bias, mlp_bias = getattr(config, "attention_bias", False), getattr(config, "mlp_bias", False)
        qkv_bias = out_bias or config.model_type == "qwen2"

        def norm(name: str) -> Norm:
            return self._load_norm(tensors, f"{prefix}.{name}.weight")

        def fuse(parent: str, inputs: int, biased: bool, **outputs: int) -> Linear:
            sizes = {f"{prefix}.{parent}.{name}": size for name, size in outputs.items()}
            return self._fuse(tensors, inputs, sizes, biased)

        names = [f"{prefix}.self_attn.{x}_norm.weight" for x in "qk" if config.model_type == "qwen3"]
        qk_norms = {name: self._load_parameter(tensors, name, dim) for name in names}
        qk_norm = torch.stack(list(qk_norms.values())) if qk_norms else None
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
            qk_norms=qk_norms,
            attention=replace(shape, window=_window(config, index), qk_norm=qk_norm, eps=self._eps),
            out=fuse("self_attn", heads * dim, out_bias, o_proj=hidden),
            mlp_norm=norm("post_attention_layernorm"),
            gate_up=fuse("mlp", hidden, mlp_bias, gate_proj=inner, up_proj=inner),
            down=fuse("mlp", inner, mlp_bias, down_proj=hidden),
        )

    def _load_norm(self, tensors: Tensors, name: str) -> Norm:
        weight = self._load_parameter(tensors, name, self._config.hidden_size)
        return Norm(name, self.kernels.vector(weight), self._eps)

    def _load_parameter(self, tensors: Tensors, name: str, size: int) -> torch.Tensor:
        self._parameters[name] = tensors.take(name, size).to(
            self.kernels.device, self.kernels.dtype, copy=True
        )
        return self._parameters[name]

    def _fuse(self, tensors: Tensors, inputs: int, sizes: dict[str, int], biased: bool) -> Linear:
        """Layers that read the same input, as one matrix."""
        weight = torch.cat([tensors.take(f"{name}.weight", size, inputs) for name, size in sizes.items()])
        bias = None
        if biased:
            bias = torch.cat([tensors.take(f"{name}.bias", size) for name, size in sizes.items()]).float()
        site, column = self._projections[-1].site + 1 if self._projections else 1, 0
        matrix = self.kernels.matrix(weight, bias, site)
        for name, outputs in sizes.items():
            part = None if bias is None else bias[column : column + outputs]
            self._projections.append(Projection(name, matrix, inputs, outputs, part, site, column))
            column += outputs
        return Linear(matrix, site)


def _run(k: Kernels, stack: list[tuple[Layer, KvCache]], x: Rows, batch: Batch) -> Rows:
    for layer, cache in stack:
        qkv = batch.linear(batch.rms_norm(x, layer.attention_norm), layer.qkv)
        x = batch.linear(batch.attend(qkv, cache, layer.qk_norms), layer.out, add_to=x)
        gate_up = batch.linear(batch.rms_norm(x, layer.mlp_norm), layer.gate_up)
        x = batch.linear(k.swiglu(gate_up), layer.down, add_to=x)
    return x


def _run_uncorrected(k: Kernels, stack: list[tuple[Layer, KvCache]], x: Rows, plan: Plan) -> Rows:
    return _run(k, stack, x, Batch(k, [], [], plan))


def _window(config: PreTrainedConfig, layer: int) -> int | None:
    slides = config.model_type == "mistral" or (
        config.model_type != "llama" and config.layer_types[layer] == "sliding_attention"
    )
    return config.sliding_window if slides else None


def _rotary_table(config: PreTrainedConfig, positions: int) -> torch.Tensor:
    rope, dim = config.rope_parameters, attention_shape(config).head_dim
    if rope["rope_type"] == "default":
        frequencies, scale = 1 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    angles = torch.arange(positions)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1) * scale
