"""BERT, and the families that differ from it only in their names, their positions and their heads."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from app.encoders.micro_batches import IntArray
from app.encoders.native.backbone import Backbone, HeadLayer, load_embedding, named_modules, prepare_attention
from app.encoders.native.batch import EncoderBatch, LayerNorm
from app.kernels.devices import upload
from app.kernels.encoder import EncoderKernels
from app.kernels.interface import Activations, AttentionSpec, PackedWeight
from app.models.interface import LoadOptions
from app.models.layers.attention import Attention
from app.models.layers.loader import Inventory, ModuleLoader


class LayerNames(NamedTuple):
    """The names of a layer's modules."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


@dataclass(frozen=True)
class BertLayer:
    """Attention and then an MLP, each with a layer norm after its residual connection."""

    attention: Attention
    attention_norm: LayerNorm
    up: PackedWeight
    down: PackedWeight
    mlp_norm: LayerNorm

    def __call__(self, x: Activations, batch: EncoderBatch) -> Activations:
        x = batch.layer_norm(self.attention(x, batch, residual=x), self.attention_norm)
        hidden = batch.kernels.gelu(batch.linear(x, self.up))
        return batch.layer_norm(batch.linear(hidden, self.down, residual=x), self.mlp_norm)


class Bert(Backbone):
    """A BERT model."""

    prefix, names = "bert.", LayerNames()
    classifier: tuple[HeadLayer, ...] = (HeadLayer("pooler.dense", torch.tanh), HeadLayer("classifier"))
    language_head: tuple[HeadLayer, ...] = (
        HeadLayer("cls.predictions.transform.dense", F.gelu),
        HeadLayer("cls.predictions.transform.LayerNorm"),
        HeadLayer("cls.predictions.decoder"),
    )
    has_token_types = True

    @classmethod
    def supports(cls, config: Any) -> bool:
        is_absolute = getattr(config, "position_embedding_type", "absolute") == "absolute"
        is_gelu = (getattr(config, "hidden_act", None) or config.activation) == "gelu"
        return is_absolute and is_gelu and not getattr(config, "is_decoder", False)

    def __init__(self, config: Any, folder: Path, kernels: EncoderKernels, options: LoadOptions) -> None:
        super().__init__(config, folder, kernels, options)
        self.eps, loaded = self.norm_eps(), Inventory()
        self.max_positions = config.max_position_embeddings - self.position_offset
        load = ModuleLoader(self.open(folder, options), kernels, loaded, config.hidden_size, self.eps, 0.0)

        tables, width = load / "embeddings", self.embedding_size()
        words = load_embedding(tables, "word_embeddings", config.vocab_size, width)
        self._positions = tables.constant("position_embeddings.weight", config.max_position_embeddings, width)
        self._types = None
        if self.has_token_types:
            self._types = tables.constant("token_type_embeddings.weight", config.type_vocab_size, width)
        self._norm = LayerNorm.load(tables, "LayerNorm", size=width)
        self._projection = None
        if width != config.hidden_size:
            self._projection = load.linear(width, {"embeddings_project": config.hidden_size}, bias=True)

        self._layers = [
            self._layer(load / f"{self.names.layers}.{i}") for i in range(config.num_hidden_layers)
        ]
        prepare_attention(self, loaded, relative_bias=self.relative_bias(load))
        self.modules = named_modules(words, loaded)

    @property
    def position_offset(self) -> int:
        return 0

    def norm_eps(self) -> float:
        return float(self.config.layer_norm_eps)

    def embedding_size(self) -> int:
        return int(self.config.hidden_size)

    def intermediate_size(self) -> int:
        return int(self.config.intermediate_size)

    def relative_bias(self, load: ModuleLoader) -> Tensor | None:
        return None

    def position_ids(self, ids: list[int]) -> IntArray:
        return np.arange(len(ids))

    def hidden_states(self, batch: EncoderBatch) -> Activations:
        k = batch.kernels
        x = batch.embed(self.modules.embedding, batch.token_ids)
        if self._types is not None:
            k.to_torch(x).add_(self._types.index_select(0, upload(batch.type_ids, torch.long, k.device)))
        positions = np.concatenate([self.position_ids(row.ids) for row in batch.rows])
        k.to_torch(x).add_(self._positions.index_select(0, upload(positions, torch.long, k.device)))
        x = batch.layer_norm(x, self._norm)
        return batch.run(self._layers, batch.linear(x, self._projection) if self._projection else x)

    def _layer(self, load: ModuleLoader) -> BertLayer:
        names, size, inner = self.names, load.hidden_size, self.intermediate_size()
        heads = self.config.num_attention_heads
        attention = Attention(
            load.linear(size, dict.fromkeys(names.qkv, size), bias=True),
            load.attention(AttentionSpec(heads, heads, size // heads), rope=None),
            load.linear(size, {names.output: size}, bias=True),
        )
        up, down = load.linear(size, {names.up: inner}, True), load.linear(inner, {names.down: size}, True)
        norms = [LayerNorm.load(load, name) for name in (names.attention_norm, names.mlp_norm)]
        return BertLayer(attention, norms[0], up, down, norms[1])


class Electra(Bert):
    """An ELECTRA model, whose embeddings may be narrower than its layers."""

    prefix, language_head = "electra.", ()
    classifier = (HeadLayer("classifier.dense", F.gelu), HeadLayer("classifier.out_proj"))

    def embedding_size(self) -> int:
        return int(self.config.embedding_size)


class DistilBert(Bert):
    """A DistilBERT model, which has no token types."""

    prefix, has_token_types = "distilbert.", False
    names = LayerNames(
        "transformer.layer",
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        *("attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
    )
    classifier = (HeadLayer("pre_classifier", F.relu), HeadLayer("classifier"))
    language_head = (
        HeadLayer("vocab_transform", F.gelu),
        HeadLayer("vocab_layer_norm"),
        HeadLayer("vocab_projector"),
    )

    def norm_eps(self) -> float:
        return 1e-12

    def intermediate_size(self) -> int:
        return int(self.config.hidden_dim)


class Roberta(Bert):
    """A RoBERTa, XLM-RoBERTa or CamemBERT model. Positions count from just above the padding id."""

    prefix = "roberta."
    classifier = (HeadLayer("classifier.dense", torch.tanh), HeadLayer("classifier.out_proj"))
    language_head = (
        HeadLayer("lm_head.dense", F.gelu),
        HeadLayer("lm_head.layer_norm"),
        HeadLayer("lm_head.decoder"),
    )

    @property
    def position_offset(self) -> int:
        return int(self.config.pad_token_id) + 1

    def position_ids(self, ids: list[int]) -> IntArray:
        padding = self.position_offset - 1
        counted = np.array(ids) != padding  # a padding token is skipped even inside a text
        return np.where(counted, counted.cumsum() + padding, padding)


class MPNet(Roberta):
    """An MPNet model, whose attention adds a learned bias for each distance between two tokens."""

    prefix, has_token_types = "mpnet.", False
    names = LayerNames(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )

    @property
    def position_offset(self) -> int:
        return 2

    def relative_bias(self, load: ModuleLoader) -> Tensor:
        """Use T5's buckets: 16 for each direction, 8 of them exact and the rest logarithmic up to 128."""
        shape = self.config.relative_attention_num_buckets, self.config.num_attention_heads
        table = load.constant("encoder.relative_attention_bias.weight", *shape)
        offsets = torch.arange(1 - self.max_positions, self.max_positions)
        distances = offsets.abs()
        far = 8 + (torch.log(distances.clamp(min=8).float() / 8) / math.log(16) * 8).long()
        buckets = 16 * (offsets > 0) + torch.where(distances < 8, distances, far.clamp(max=15))
        return table[buckets].T.contiguous()
