"""The native decoder: an embedding, the layers that a family defines, a final norm and an LM head."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import PreTrainedConfig

from app.kernels.interface import Activations, BatchMetadata, Kernels
from app.models import rope
from app.models.checkpoint import max_model_len, text_config, vision_config
from app.models.interface import Decoder, LoadOptions, ModelInput, NamedModules, Projection
from app.models.layers.batch import ForwardBatch
from app.models.layers.block import Sublayer, with_hooks
from app.models.layers.loader import Inventory, ModuleLoader
from app.models.layers.mlp import MixtureOfExperts, treats_rows_alone
from app.models.mtp import MtpLayer, mtp_modules
from app.models.steering import Hooks
from app.models.tensors import CheckpointTensors, Renames
from app.quantization.formats import Matrix, dense

PER_LAYER_INPUTS = "per_layer_inputs"
_MIN_SKIPPED_ROWS = 8  # fewer would not pay for a second batch's metadata


class NativeDecoder(Decoder):
    """A model that runs wholly on our kernels. A subclass for each family says what a `layer` consists of.

    A pipeline stage loads only some `layers`. The first stage has the embedding, and the last the LM head.
    """

    renames: ClassVar[Renames] = ()  # from the names in older checkpoints to today's
    final_norm: ClassVar[str] = "norm"
    norm_offset: ClassVar[float] = 0.0

    def __init__(
        self,
        config: PreTrainedConfig,
        folder: Path,
        kernels: Kernels,
        options: LoadOptions,
        layers: range | None = None,
    ) -> None:
        self.config: Any = text_config(config)
        self.kernels, self._has_vision_tower = kernels, vision_config(folder) is not None
        self.vocab_size = self.config.vocab_size
        self.max_model_len = max_model_len(self.config)
        self.kv_caches, self.states = [], []
        total = self.config.num_hidden_layers
        layers = layers or range(total)
        self.is_first, self.is_last = layers.start == 0, layers.stop == total

        tensors = CheckpointTensors(folder, options, self.renames)
        self._inventory = inventory = Inventory()
        eps = getattr(self.config, "rms_norm_eps", None) or self.config.norm_eps
        load = ModuleLoader(
            tensors, kernels, inventory, self.config.hidden_size, float(eps), self.norm_offset
        )
        self.layer_indices, self._layers = layers, self.layers(load / "model", layers)
        self.add_hooks({}, num_directions=0)
        self._norm = (load / "model").norm(self.final_norm) if self.is_last else None
        self._merge_streams = self.merge_streams(load / "model") if self.is_last else None
        ties = any(getattr(each, "tie_word_embeddings", False) for each in (config, self.config))
        self.modules = self._named_modules(self._load_embeddings(tensors, ties), layers)
        self.num_parameters = inventory.num_parameters + self.is_last * self.modules.lm_head.num_parameters
        self.mtp = (
            MtpLayer.load(load, options.mtp, total, self.layer, self.merge_streams) if options.mtp else None
        )
        tensors.check_all_used([*self.modules.in_other_stages, *inventory.unused, *mtp_modules(self.config)])

        self.attention_specs = [attention.spec for attention in inventory.attention]
        self.attention_specs += [cache.spec for cache in inventory.entries]
        self.state_bytes = sum(state.nbytes for state in inventory.states)
        modules = (getattr(each, "module", None) for each in self._sublayers)
        for mixture, following in pairwise(each for each in modules if isinstance(each, MixtureOfExperts)):
            mixture.following = following

    @abstractmethod
    def layer(self, load: ModuleLoader, index: int) -> list[Sublayer]:
        """Load one layer: a `Branch` that mixes tokens, another for the FFN, and then any further sublayers.

        The index after the last is that of the multi-token-prediction layer.
        """

    def layers(self, load: ModuleLoader, indices: range) -> dict[int, list[Sublayer]]:
        return {index: self.layer(load / f"layers.{index}", index) for index in indices}

    def merge_streams(self, load: ModuleLoader) -> Sublayer | None:
        """Load what makes one residual stream of several before the final norm, in a model that has them."""
        return None

    def with_hooks(self, layer: list[Sublayer], index: int, hooks: Hooks) -> list[Sublayer]:
        return with_hooks(layer, index, hooks)

    def layer_type(self, index: int) -> str:
        types = getattr(self.config, "layer_types", None) or ()
        return types[index] if index < len(types) else "full_attention"

    @classmethod
    def supports(cls, config: Any) -> bool:
        """Return whether the kernels implement a text config's activation function and rotary embedding."""
        return getattr(config, "hidden_act", "silu") == "silu" and rope.is_static(config)

    @property
    def fits_cuda_graphs(self) -> bool:
        """Whether the layers need nothing but the hidden states, per-layer inputs and the batch metadata."""
        return True

    @property
    def per_layer_inputs_size(self) -> int:
        """The width of the `PER_LAYER_INPUTS` that `embed` or `share_tokens` leaves in the batch, if any."""
        return 0

    @property
    def residual_size(self) -> int:
        """The width of the hidden states between layers."""
        return int(self.config.hidden_size)

    @property
    def can_add_tokens(self) -> bool:
        return True

    def embed(self, token_ids: Sequence[int], batch: ForwardBatch) -> Activations:
        return batch.embed(self.modules.embedding, token_ids)

    def share_tokens(self, token_ids: Sequence[int], batch: ForwardBatch) -> None:
        """Leave in `batch.shared` what the layers of any pipeline stage need to know of the tokens."""

    def logits(self, hidden_states: Activations, batch: ForwardBatch) -> Activations:
        return batch.logits(hidden_states, self.modules.lm_head)

    def add_hooks(self, hooks: Hooks, num_directions: int) -> None:
        layers = (self.with_hooks(layer, index, hooks) for index, layer in self._layers.items())
        self._sublayers = list(chain.from_iterable(layers))
        self._num_directions = num_directions

    def allocate_kv_cache(
        self, max_model_len: int, num_blocks: int, num_window_blocks: int = 0, num_states: int = 0
    ) -> None:
        k = self.kernels
        cos_sin = cache(lambda rope: rope and rope.cos_sin(max_model_len).to(k.device))
        for attention in self._inventory.attention:
            attention.cos_sin = cos_sin(attention.rope)
            spec = replace(attention.spec, cos_sin=attention.cos_sin)
            attention.kv_cache = k.allocate_kv_cache(
                spec, (spec.sliding_window and num_window_blocks) or num_blocks
            )
        for entries in self._inventory.entries:
            entries.allocate(k, num_blocks, max_model_len)
        for state in self._inventory.states:
            state.allocate(k, num_states)
        self.kv_caches = [attention.kv_cache for attention in self._inventory.attention]
        self.states = [k.to_torch(state.slots) for state in self._inventory.states]
        # A bound method would form a reference cycle, which keeps a dropped model's weights in memory.
        run = partial(_run_plain_lora, k, self._sublayers, self.per_layer_inputs_size)
        sizes = self.residual_size + self.per_layer_inputs_size, max_model_len, self._num_directions
        self._graphs = k.capture_graphs(run, *sizes) if self.fits_cuda_graphs else None

    def kv_block_views(self) -> list[list[torch.Tensor]]:
        return super().kv_block_views() + [[cache.blocks] for cache in self._inventory.entries]

    def forward_on_device(self, inputs: ModelInput, hidden_states: Activations | None = None) -> Activations:
        """Run one step. A stage that is not the last returns all rows' `hidden_states` for the next one."""
        batch = ForwardBatch(self.kernels, inputs.spans, inputs.logits_indices, images=inputs.images)
        x = batch.with_images(self.embed(inputs.token_ids, batch)) if hidden_states is None else hidden_states
        self.share_tokens(inputs.token_ids, batch)
        if self._may_skip_rows(inputs, batch):
            return self._logits_skipping_rows(x, inputs.logits_indices, batch)
        if not self._graphs or batch.corrections or batch.images:
            x = batch.run(self._sublayers, x)
        elif size := self.per_layer_inputs_size:
            both = self._graphs(self.kernels.concat(x, batch.shared[PER_LAYER_INPUTS]), batch.metadata)
            x = self.kernels.concat(both[:, :-size])
        else:
            x = self._graphs(x, batch.metadata)  # the same layers, which a GPU replays as a CUDA graph
        if self._norm is None:
            return x
        normed = batch.rms_norm(self._merge_streams(x, batch) if self._merge_streams else x, self._norm)
        if self.mtp:
            self.mtp.target_hidden_states = x if self._merge_streams else normed
        return self.logits(self.kernels.gather_rows(normed, inputs.logits_indices), batch)

    def _may_skip_rows(self, inputs: ModelInput, batch: ForwardBatch) -> bool:
        """Whether the last MLP may leave out the rows that need no logits, which is most of a prompt."""
        return (
            batch.num_tokens - len(inputs.logits_indices) >= _MIN_SKIPPED_ROWS
            and self.kernels.name == "numba"  # elsewhere, a row's rounding would depend on the rest
            and self.is_last
            and not (self.mtp or self._merge_streams)
            and treats_rows_alone(self._sublayers[-1])
        )

    def _logits_skipping_rows(
        self, x: Activations, indices: Sequence[int], batch: ForwardBatch
    ) -> Activations:
        assert self._norm
        *earlier, last = self._sublayers
        x = self.kernels.gather_rows(batch.run(earlier, x), indices)
        if indices:
            batch = batch.of_logits_rows()
            x = batch.rms_norm(last(x, batch), self._norm)
        return self.logits(x, batch)

    def _named_modules(self, embeddings: tuple[Projection, Projection, bool], layers: range) -> NamedModules:
        others = [f"model.layers.{i}" for i in range(self.config.num_hidden_layers) if i not in layers]
        others += [] if self.is_first else ["model.embed_tokens"]
        others += [] if self.is_last else [f"model.{self.final_norm}", "model.hc_head", "lm_head"]
        loaded = self._inventory
        return NamedModules(
            *embeddings,
            projections=list(loaded.projections),
            parameters=dict(loaded.parameters),
            shared_parameters=frozenset(loaded.shared_parameters),
            experts=tuple(loaded.experts),
            latent_projections=tuple(loaded.latent_projections),
            grouped_projections=tuple(loaded.grouped_projections),
            unused=frozenset(loaded.unused),
            in_other_stages=frozenset(others),
            has_vision_tower=self._has_vision_tower,
            can_add_tokens=self.can_add_tokens,
        )

    def _load_embeddings(self, tensors: CheckpointTensors, tied: bool) -> tuple[Projection, Projection, bool]:
        """Return the embedding, the LM head and whether they are tied. A stage packs only what it uses."""
        shape, source = (self.vocab_size, self.config.hidden_size), tensors.matrices
        read_table = read_head = tensors.take_matrix("model.embed_tokens.weight", *shape)
        if "lm_head.weight" in tensors or not tied:
            read_head = tensors.take_matrix("lm_head.weight", *shape)
            tied = tied and torch.equal(dense(read_head()), dense(read_table()))

        def load(name: str, read: Callable[[], Matrix], is_used: bool) -> Projection:
            packed = self.kernels.load_weight([source.stored(name, shape[1], read)]) if is_used else None
            return Projection(name, packed, shape[1], shape[0], quantizer=source.quantizer(name, shape[1]))

        lm_head = load("lm_head", read_head, self.is_last)
        if not tied:
            return load("model.embed_tokens", read_table, self.is_first), lm_head, False
        embedding = lm_head if self.is_first and self.is_last else load("lm_head", read_head, self.is_first)
        return replace(embedding, name="model.embed_tokens"), lm_head, True


def _run_plain_lora(
    k: Kernels, sublayers: list[Sublayer], inputs_size: int, x: Activations, metadata: BatchMetadata
) -> Activations:
    """Run the layers for a batch whose adapters are plain LoRA. A CUDA graph can capture this.

    A graph has one input, so any per-layer inputs are the last `inputs_size` columns of `x` and the result.
    """
    batch = ForwardBatch(k, spans=[], logits_indices=[], metadata=metadata)
    if not inputs_size:
        return batch.run(sublayers, x)
    batch.shared[PER_LAYER_INPUTS] = x[:, -inputs_size:]
    x[:, :-inputs_size] = batch.run(sublayers, k.concat(x[:, :-inputs_size]))
    return x
