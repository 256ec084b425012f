"""ModernBERT: RoPE, a gated MLP, a norm before each module, and a sliding window in most layers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.nn.functional as F

from app.encoders.native.backbone import Backbone, HeadLayer, load_embedding, named_modules, prepare_attention
from app.encoders.native.batch import EncoderBatch, LayerNorm
from app.kernels.encoder import EncoderKernels
from app.kernels.interface import Activations, AttentionSpec, PackedWeight
from app.models import rope
from app.models.interface import LoadOptions
from app.models.layers.attention import Attention
from app.models.layers.loader import Inventory, ModuleLoader

_HEAD_ACTIVATIONS: dict[str, Any] = {"gelu": F.gelu, "silu": F.silu}


@dataclass(frozen=True)
class ModernBertLayer:
    """Attention and then a gated MLP. The first layer's input has been normalised already."""

    attention_norm: LayerNorm | None
    attention: Attention
    mlp_norm: LayerNorm
    gate_up: PackedWeight
    down: PackedWeight

    def __call__(self, x: Activations, batch: EncoderBatch) -> Activations:
        x = self.attention(batch.layer_norm(x, self.attention_norm) if self.attention_norm else x, batch, x)
        hidden = batch.kernels.gelu(
            batch.linear(batch.layer_norm(x, self.mlp_norm), self.gate_up), gated=True
        )
        return batch.linear(hidden, self.down, residual=x)


class ModernBert(Backbone):
    """A ModernBERT model."""

    prefix = "model."

    @classmethod
    def supports(cls, config: Any) -> bool:
        is_gelu = config.hidden_activation == "gelu" and config.classifier_activation in _HEAD_ACTIVATIONS
        return is_gelu and rope.is_static(config) and getattr(config, "causal_mask", False) is not True

    def __init__(self, config: Any, folder: Path, kernels: EncoderKernels, options: LoadOptions) -> None:
        super().__init__(config, folder, kernels, options)
        self.eps, self.max_positions = float(config.norm_eps), config.max_position_embeddings
        transform = (
            HeadLayer("head.dense", _HEAD_ACTIVATIONS[config.classifier_activation], config.classifier_bias),
            HeadLayer("head.norm", has_bias=config.norm_bias),
        )
        self.classifier, self.classifier_pooling = (
            (*transform, HeadLayer("classifier")),
            config.classifier_pooling,
        )
        self.language_head = (*transform, HeadLayer("decoder", has_bias=config.decoder_bias))

        loaded = Inventory()
        load = ModuleLoader(self.open(folder, options), kernels, loaded, config.hidden_size, self.eps, 0.0)
        words = load_embedding(load, "embeddings.tok_embeddings", config.vocab_size, config.hidden_size)
        self._first_norm = LayerNorm.load(load, "embeddings.norm", config.norm_bias)
        self._layers = [self._layer(load / f"layers.{i}", i) for i in range(config.num_hidden_layers)]
        self._last_norm = LayerNorm.load(load, "final_norm", config.norm_bias)
        prepare_attention(self, loaded)
        self.modules = named_modules(words, loaded)

    def hidden_states(self, batch: EncoderBatch) -> Activations:
        x = batch.layer_norm(batch.embed(self.modules.embedding, batch.token_ids), self._first_norm)
        return batch.layer_norm(batch.run(self._layers, x), self._last_norm)

    def _layer(self, load: ModuleLoader, index: int) -> ModernBertLayer:
        config, size, kind = self.config, load.hidden_size, self.config.layer_types[index]
        heads, inner = config.num_attention_heads, config.intermediate_size
        window = config.local_attention // 2 + 1 if kind == "sliding_attention" else None
        spec = AttentionSpec(heads, heads, size // heads, sliding_window=window)
        attention = Attention(
            load.linear(size, {"attn.Wqkv": 3 * size}, config.attention_bias),
            load.attention(spec, rope.Rope.from_config(config, spec.head_dim, kind)),
            load.linear(size, {"attn.Wo": size}, config.attention_bias),
        )
        return ModernBertLayer(
            LayerNorm.load(load, "attn_norm", config.norm_bias) if index else None,
            attention,
            LayerNorm.load(load, "mlp_norm", config.norm_bias),
            load.linear(size, {"mlp.Wi": 2 * inner}, config.mlp_bias),
            load.linear(inner, {"mlp.Wo": size}, config.mlp_bias),
        )
