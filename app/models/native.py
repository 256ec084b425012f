"""The native decoder: the layers that all Llama-like families share, and how their weights are loaded."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from app.kernels.interface import (
    Activations,
    AttentionSpec,
    BatchMetadata,
    Kernels,
    KVCache,
    PackedWeight,
    Span,
)
from app.models.checkpoint import attention_spec, max_positions
from app.models.interface import Decoder, NamedModules, Projection
from app.models.layers import ForwardBatch, RMSNorm
from app.models.tensors import CheckpointTensors
from app.quantization.formats import Matrix, dense

_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change with the sequence length


class LayerSpec(NamedTuple):
    """The ways in which a decoder layer may differ between model families."""

    qkv_bias: bool
    o_proj_bias: bool
    mlp_bias: bool
    qk_norm: bool = False
    sliding_window: int | None = None


@dataclass(frozen=True)
class DecoderLayer:
    """One transformer block: attention and a SwiGLU MLP, each after an RMS norm and added to the residual."""

    input_layernorm: RMSNorm
    qkv_proj: PackedWeight
    qk_norms: dict[str, torch.Tensor]  # by parameter name; empty if the layer has none
    attention: AttentionSpec
    o_proj: PackedWeight
    post_attention_layernorm: RMSNorm
    gate_up_proj: PackedWeight
    down_proj: PackedWeight

    def forward(self, x: Activations, kv_cache: KVCache, batch: ForwardBatch) -> Activations:
        qkv = batch.linear(batch.rms_norm(x, self.input_layernorm), self.qkv_proj)
        x = batch.linear(batch.attention(qkv, kv_cache, self.qk_norms), self.o_proj, residual=x)
        gate_up = batch.linear(batch.rms_norm(x, self.post_attention_layernorm), self.gate_up_proj)
        return batch.linear(batch.kernels.swiglu(gate_up), self.down_proj, residual=x)


_Stack = list[tuple[DecoderLayer, KVCache]]


class NativeDecoder(Decoder):
    """A Llama-like model that runs wholly on our kernels. A subclass for each family gives its `layer_spec`.

    A pipeline stage loads only some `layers`. The first stage has the embedding, and the last the LM head.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        folder: Path,
        kernels: Kernels,
        quantization: str | None,
        layers: range | None = None,
    ) -> None:
        layers, tensors = layers or range(config.num_hidden_layers), CheckpointTensors(folder, quantization)
        self.is_first, self.is_last = layers.start == 0, layers.stop == config.num_hidden_layers
        self.config = config
        self.kernels = kernels
        self.vocab_size = config.vocab_size
        self.max_model_len = max_positions(config)
        self.head_dim = attention_spec(config).head_dim
        self.kv_caches = []
        self._eps = float(config.rms_norm_eps)
        self._projections: list[Projection] = []
        self._parameters: dict[str, torch.Tensor] = {}

        self._layers = [self._load_layer(tensors, index) for index in layers]
        others = self._modules_of_other_stages(layers)
        self._norm = self._load_norm(tensors, "model.norm.weight") if self.is_last else None
        embeddings = self._load_embeddings(tensors)
        self.modules = NamedModules(*embeddings, self._projections, self._parameters, in_other_stages=others)
        tensors.check_all_used(others)

        self.kv_values_per_token = sum(layer.attention.kv_values_per_token for layer in self._layers)
        projections = [self.modules.lm_head] * self.is_last + self._projections
        self.num_parameters = sum(projection.num_parameters for projection in projections)

    @abstractmethod
    def layer_spec(self, index: int) -> LayerSpec:
        """Return what this family's layer number `index` consists of."""

    @staticmethod
    def supports(config: PreTrainedConfig) -> bool:
        """Return whether the kernels implement the config's activation function and rotary embedding."""
        return (
            config.hidden_act == "silu"
            and config.rope_parameters["rope_type"] in _STATIC_ROPE_TYPES
            and config.rope_parameters.get("partial_rotary_factor", 1) == 1
        )

    def allocate_kv_cache(self, max_model_len: int, num_blocks: int) -> None:
        cos_sin = _cos_sin_cache(self.config, max_model_len).to(self.kernels.device)
        specs = [replace(layer.attention, cos_sin=cos_sin) for layer in self._layers]
        self.kv_caches = [self.kernels.allocate_kv_cache(spec, num_blocks) for spec in specs]
        self._stack = list(zip(self._layers, self.kv_caches, strict=True))
        # A bound method would form a reference cycle, which keeps a dropped model's weights in memory.
        run = partial(_run_plain_lora, self.kernels, self._stack)
        self._run_plain = self.kernels.capture_graphs(run, self.config.hidden_size, max_model_len)

    def forward_on_device(
        self,
        token_ids: Sequence[int],
        spans: Sequence[Span],
        logits_indices: list[int],
        hidden_states: Activations | None = None,
    ) -> Activations:
        """Run one step. A stage that is not the last returns all rows' `hidden_states` for the next one."""
        batch = ForwardBatch(self.kernels, spans, logits_indices)
        x = batch.embed(self.modules.embedding, token_ids) if hidden_states is None else hidden_states
        # `_run_plain` is `_run_layers` too, but on a GPU it is replayed as a CUDA graph.
        x = _run_layers(self._stack, x, batch) if batch.corrections else self._run_plain(x, batch.metadata)
        if self._norm is None:
            return x
        x = self.kernels.gather_rows(batch.rms_norm(x, self._norm), logits_indices)
        return batch.logits(x, self.modules.lm_head)

    def _modules_of_other_stages(self, layers: range) -> frozenset[str]:
        own = [*(projection.name for projection in self._projections), *self._parameters]
        suffixes = {name.removesuffix(".weight").split(".", 3)[3] for name in own}  # after `model.layers.N.`
        others = [index for index in range(self.config.num_hidden_layers) if index not in layers]
        names = [f"model.layers.{index}.{suffix}" for index in others for suffix in suffixes]
        names += [] if self.is_first else ["model.embed_tokens"]
        names += [] if self.is_last else ["model.norm", "lm_head"]
        return frozenset(names)

    def _load_embeddings(self, tensors: CheckpointTensors) -> tuple[Projection, Projection, bool]:
        """Return the embedding, the LM head and whether they are tied. A stage packs only what it uses."""
        shape, tied = (self.vocab_size, self.config.hidden_size), self.config.tie_word_embeddings
        read_table = read_head = tensors.take_matrix("model.embed_tokens.weight", *shape)
        if "lm_head.weight" in tensors or not tied:
            read_head = tensors.take_matrix("lm_head.weight", *shape)
            tied = tied and torch.equal(dense(read_head()), dense(read_table()))

        def load(name: str, read: Callable[[], Matrix], is_used: bool) -> Projection:
            stored, quantizer = (
                tensors.matrices.stored(name, shape[1], read),
                tensors.matrices.quantizer(name, shape[1]),
            )
            packed = self.kernels.load_weight([stored]) if is_used else None
            return Projection(name, packed, shape[1], shape[0], quantizer=quantizer)

        lm_head = load("lm_head", read_head, self.is_last)
        if not tied:
            return load("model.embed_tokens", read_table, self.is_first), lm_head, False
        embedding = lm_head if self.is_first and self.is_last else load("lm_head", read_head, self.is_first)
        return replace(embedding, name="model.embed_tokens"), lm_head, True

    def _load_layer(self, tensors: CheckpointTensors, index: int) -> DecoderLayer:
        spec, attention = self.layer_spec(index), attention_spec(self.config)
        prefix, hidden, inner = (
            f"model.layers.{index}",
            self.config.hidden_size,
            self.config.intermediate_size,
        )
        q_size, kv_size = attention.q_size, attention.num_kv_heads * attention.head_dim
        attention_linear = partial(self._load_linear, tensors, f"{prefix}.self_attn")
        mlp_linear = partial(self._load_linear, tensors, f"{prefix}.mlp")

        names = [f"{prefix}.self_attn.{x}_norm.weight" for x in "qk" if spec.qk_norm]
        qk_norms = {name: self._load_parameter(tensors, name, attention.head_dim) for name in names}
        qk_norm = torch.stack(list(qk_norms.values())) if qk_norms else None
        return DecoderLayer(
            input_layernorm=self._load_norm(tensors, f"{prefix}.input_layernorm.weight"),
            qkv_proj=attention_linear(hidden, spec.qkv_bias, q_proj=q_size, k_proj=kv_size, v_proj=kv_size),
            qk_norms=qk_norms,
            attention=replace(attention, sliding_window=spec.sliding_window, qk_norm=qk_norm, eps=self._eps),
            o_proj=attention_linear(q_size, spec.o_proj_bias, o_proj=hidden),
            post_attention_layernorm=self._load_norm(tensors, f"{prefix}.post_attention_layernorm.weight"),
            gate_up_proj=mlp_linear(hidden, spec.mlp_bias, gate_proj=inner, up_proj=inner),
            down_proj=mlp_linear(inner, spec.mlp_bias, down_proj=hidden),
        )

    def _load_norm(self, tensors: CheckpointTensors, name: str) -> RMSNorm:
        weight = self._load_parameter(tensors, name, self.config.hidden_size)
        return RMSNorm(name, self.kernels.pack_vector(weight), self._eps)

    def _load_parameter(self, tensors: CheckpointTensors, name: str, size: int) -> torch.Tensor:
        device, dtype = self.kernels.device, self.kernels.activation_dtype
        self._parameters[name] = tensors.take(name, size).to(device, dtype, copy=True)
        return self._parameters[name]

    def _load_linear(
        self, tensors: CheckpointTensors, parent: str, in_features: int, has_bias: bool, **out_features: int
    ) -> PackedWeight:
        """Load the layers that `out_features` names, which read the same input, as one fused weight."""
        sizes = {f"{parent}.{name}": size for name, size in out_features.items()}
        stored, bias = [], None
        for name, size in sizes.items():
            read = tensors.take_matrix(f"{name}.weight", size, in_features)
            stored.append(tensors.matrices.stored(name, in_features, read))
        if has_bias:
            bias = torch.cat([tensors.take(f"{name}.bias", size) for name, size in sizes.items()]).float()
        linear_id, offset = self._projections[-1].linear_id + 1 if self._projections else 1, 0
        fused = self.kernels.load_weight(stored, bias, linear_id)
        for name, size in sizes.items():
            own_bias = None if bias is None else bias[offset : offset + size]
            projection = Projection(name, fused, in_features, size, own_bias, linear_id, offset)
            self._projections.append(
                replace(projection, quantizer=tensors.matrices.quantizer(name, in_features))
            )
            offset += size
        return fused


def _run_layers(stack: _Stack, x: Activations, batch: ForwardBatch) -> Activations:
    for layer, kv_cache in stack:
        x = layer.forward(x, kv_cache, batch)
    return x


def _run_plain_lora(k: Kernels, stack: _Stack, x: Activations, metadata: BatchMetadata) -> Activations:
    """Run the layers for a batch whose adapters are plain LoRA. A CUDA graph can capture this."""
    return _run_layers(stack, x, ForwardBatch(k, spans=[], logits_indices=[], metadata=metadata))


def _cos_sin_cache(config: PreTrainedConfig, max_model_len: int) -> torch.Tensor:
    rope, dim = config.rope_parameters, attention_spec(config).head_dim
    if rope["rope_type"] == "default":
        inv_freq, scale = 1 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim), 1.0
    else:
        inv_freq, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    angles = torch.arange(max_model_len)[:, None] * inv_freq
    return torch.cat([angles.cos(), angles.sin()], dim=1) * scale
