"""Loads a PEFT LoRA adapter. Anything that we would not compute exactly as PEFT does is a `LoadError`."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from app.errors import LoadError
from app.kernels.interface import Kernels, LoRAHandle, LoRALayerWeights
from app.kernels.memory import weight_nbytes
from app.lora import layouts
from app.lora.adapted_weight import AdaptedWeight
from app.lora.config import PeftAdapterConfig, read_fields
from app.lora.embeddings import read_embeddings
from app.lora.grouped import read_grouped
from app.lora.tensors import AdapterTensors, read_tensors, split_by_tower
from app.lora.tinker import from_tinker
from app.models.interface import Adaptable, Decoder, NamedModules, Projection
from app.models.lora_weights import Correction, EmbeddingLoRA, LoRAWeights, ReplacedRows
from app.sources.adapter_files import CONFIG, INTERLEAVED_ROPE, weights_file


@dataclass(frozen=True, eq=False)
class TowerAdapter:
    """An adapter's changes to the vision tower, as they were saved. The tower may never be loaded."""

    folder: Path
    fields: dict[str, Any]  # of its config
    tensors: dict[str, Tensor]

    def pack(self, kernels: Kernels, modules: NamedModules) -> LoRAWeights:
        """Check the tensors against the tower's modules, and pack them for its kernels."""
        # The patch embedding is a convolution to PEFT, and a linear layer to us.
        flat = {
            name: each.flatten(0 if name.endswith("magnitude_vector") else 1) if each.ndim > 3 else each
            for name, each in self.tensors.items()
        }
        tensors, path = AdapterTensors(self.folder, flat), self.folder / CONFIG
        config = PeftAdapterConfig(path, self.fields, modules, tensors.lora_modules, True, is_tower=True)
        weights = _LoRAWeightsBuilder(config, tensors, kernels, modules).build_layers()
        tensors.check_all_used(())
        return weights


@dataclass(frozen=True)
class LoRAAdapter:
    """A loaded adapter: its weights, and what the engine needs to know about it."""

    lora: LoRAHandle  # for `Span.lora`
    base_model_name: str | None  # `base_model_name_or_path` in its config
    vocab_size: int
    nbytes: int  # of memory, beyond what it shares with the base model
    warnings: tuple[str, ...] = ()
    tower: TowerAdapter | None = None


def load_adapter(folder: Path, decoder: Decoder) -> LoRAAdapter:
    """Load an adapter into memory, so that its files may change. Another thread may be running `decoder`."""
    try:
        config, tensors, tower = _read_as_peft(folder, decoder)
        adapter = pack_adapter(config, tensors, Adaptable(decoder.kernels, decoder.modules))
        nbytes = adapter.nbytes + 2 * weight_nbytes(tower)  # which is also packed, once it is used
        return replace(adapter, nbytes=nbytes, tower=tower)
    except LoadError:
        raise
    except Exception as error:  # any config field may hold any value, and each can fail in its own way
        raise LoadError(f"Cannot load the adapter in {folder}: {error!r}") from error


def pack_adapter(config: PeftAdapterConfig, tensors: AdapterTensors, model: Adaptable) -> LoRAAdapter:
    """Pack an adapter's tensors for a model's kernels. One that the model has no use for is a `LoadError`."""
    embedding, lm_head = read_embeddings(config, tensors, model)
    if embedding.size > embedding.base.out_features and not model.modules.can_add_tokens:
        raise LoadError(f"{tensors.source} adds tokens, but this model has fixed experts for each token.")
    weights = _LoRAWeightsBuilder(config, tensors, *model).build(embedding, lm_head)
    tensors.check_all_used(model.modules.in_other_stages | model.modules.unused)
    return LoRAAdapter(weights, config.base_model_name, lm_head.size, weight_nbytes(weights), config.warnings)


def _read_as_peft(
    folder: Path, decoder: Decoder
) -> tuple[PeftAdapterConfig, AdapterTensors, TowerAdapter | None]:
    path, fields = folder / CONFIG, read_fields(folder / CONFIG)
    saved = read_tensors(weights := weights_file(folder))
    if layouts.is_mlx(fields):
        fields, saved = layouts.from_mlx(path, fields, saved)
    if fields.get(INTERLEAVED_ROPE):
        saved = layouts.deinterleave_rope(saved, decoder.attention_specs[0].head_dim)
    fields, saved = from_tinker(fields, layouts.with_peft_prefix(saved), decoder.modules)
    text, vision = split_by_tower(weights, saved, decoder.modules)
    tensors = AdapterTensors(weights, text)
    config = PeftAdapterConfig(path, fields, decoder.modules, tensors.lora_modules, bool(vision))
    return config, tensors, TowerAdapter(folder, fields, vision) if vision else None


def _as_dora(correction: Correction) -> Tensor | None:
    """Return a linear layer's correction as `LoRALayerWeights.dora`, if it is no more than that."""
    scale, bias = correction.dora_scale, correction.bias_delta
    if scale is None or correction.replaced:
        return None
    return torch.stack([scale, torch.zeros_like(scale) if bias is None else bias])


class _LoRAWeightsBuilder:
    """A builder that takes an adapter's tensors layer by layer, and packs them as `LoRAWeights`."""

    def __init__(
        self, config: PeftAdapterConfig, tensors: AdapterTensors, kernels: Kernels, modules: NamedModules
    ) -> None:
        self._config, self._tensors = config, tensors
        self._kernels, self._modules = kernels, modules

    def build_layers(self) -> LoRAWeights:
        """Return the weights of everything but the embedding and the LM head."""
        layers = defaultdict(list, read_grouped(self._config, self._tensors, self._modules))
        corrections = defaultdict(list)
        for base in self._modules.projections:
            if base.is_optional and not self._config.targets(base.name) and not self._has_saved(base):
                continue
            weight = self._adapted_weight(base)
            lora = self._lora(weight)
            correction = self._correction(weight, weight.replaced_rows(), lora)
            if lora and correction and (dora := _as_dora(correction)) is not None:
                lora, correction = lora._replace(dora=dora), None
            if lora:
                layers[base.linear_id].append(lora)
            if correction:
                corrections[base.linear_id].append(correction)
        packed = self._kernels.pack_lora(layers, self._modules.num_linear_ids) if layers else None
        return LoRAWeights(packed, dict(corrections), None, None, self._parameters())

    def build(self, embedding: AdaptedWeight, lm_head: AdaptedWeight) -> LoRAWeights:
        layers = self.build_layers()
        head_rows, in_other_stages = lm_head.replaced_rows(), self._modules.in_other_stages
        rows = head_rows if embedding.has_same_rows(lm_head) else embedding.replaced_rows()
        runs_embedding, runs_head = (each.base.name not in in_other_stages for each in (embedding, lm_head))
        return replace(
            layers,
            embedding=self._embedding_correction(embedding, rows) if runs_embedding else None,
            lm_head=self._correction(lm_head, head_rows, self._lora(lm_head)) if runs_head else None,
        )

    def _has_saved(self, base: Projection) -> bool:
        return any(f"{base.name}.{kind}" in self._tensors for kind in ("weight", "bias"))

    def _adapted_weight(self, base: Projection) -> AdaptedWeight:
        weight, name = AdaptedWeight(self._kernels, base, base.out_features), f"{base.name}.weight"
        if self._config.saves(base.name):
            take, shape = self._tensors.take, (base.out_features, base.in_features)
            weight.load_saved(take(name, *shape[::-1]).T if base.transposed else take(name, *shape))
        return weight

    def _lora(self, weight: AdaptedWeight) -> LoRALayerWeights | None:
        base = weight.base
        if not self._config.targets(base.name):
            return None
        rank = self._config.rank(base.name)
        a = self._tensors.take(f"{base.name}.lora_A.weight", rank, base.in_features)
        b = self._tensors.take(f"{base.name}.lora_B.weight", weight.size, rank)
        scaling = self._config.scaling(base.name)
        if self._config.residual_init:
            # Subtracting the initial product from the base is a LoRA of twice the rank.
            initial_a, initial_b = _initial_factors(self._config.residual_init, weight.dense(), rank, scaling)
            a, b = torch.cat([a.float(), initial_a]), torch.cat([b.float(), -initial_b], dim=1)
        return LoRALayerWeights(a, b, scaling, base.output_offset)

    def _correction(
        self, weight: AdaptedWeight, replaced: ReplacedRows | None, lora: LoRALayerWeights | None
    ) -> Correction | None:
        """Return what a linear layer or the LM head needs beyond the kernels' batched LoRA, if anything."""
        base = weight.base
        dora_scale = self._dora_scale(weight, lora.lora_b, lora.lora_a, dim=1) if lora else None
        bias_delta = self._bias_delta(weight, dora_scale)
        is_head = not base.linear_id
        head_lora = self._embedding_lora(lora.lora_a, lora.lora_b, lora.scaling) if lora and is_head else None
        if not replaced and not head_lora and dora_scale is None and bias_delta is None:
            return None
        columns = slice(base.output_offset, base.output_offset + weight.size)
        return Correction(
            columns, replaced, head_lora, self._on_device(dora_scale), self._on_device(bias_delta)
        )

    def _embedding_correction(
        self, weight: AdaptedWeight, replaced: ReplacedRows | None
    ) -> Correction | None:
        name, width = weight.base.name, weight.base.in_features
        if not self._config.targets(name):
            return Correction(slice(0, width), replaced) if replaced else None
        if self._config.residual_init:
            raise LoadError(
                f"{self._config.path} has `{self._config.residual_init}` on an embedding, which PEFT lacks."
            )
        rank = self._config.rank(name)
        a = self._tensors.take(f"{name}.lora_embedding_A", rank, weight.size).T
        b = self._tensors.take(f"{name}.lora_embedding_B", width, rank)
        lora = self._embedding_lora(a, b, self._config.scaling(name))
        dora_scale = self._on_device(self._dora_scale(weight, a, b.T, dim=0))
        return Correction(slice(0, width), replaced, lora, dora_scale)

    def _dora_scale(self, weight: AdaptedWeight, left: Tensor, right: Tensor, dim: int) -> Tensor | None:
        """Return the factor that rescales each output of the adapted weight to DoRA's learned magnitude."""
        if not self._config.dora:
            return None
        name = weight.base.name
        norms = weight.norms(left, right.float() * self._config.scaling(name), dim)
        return self._tensors.take(f"{name}.lora_magnitude_vector", len(norms)) / norms

    def _bias_delta(self, weight: AdaptedWeight, dora_scale: Tensor | None) -> Tensor | None:
        """Return what to add to a layer's output to get the adapter's bias, or None if that is zero."""
        base, bias = weight.base, weight.base_bias
        is_saved = self._config.saves_bias(base.name) or weight.size > base.out_features
        if base.bias is not None and (is_saved or f"{base.name}.bias" in self._tensors):
            bias = self._tensors.take(f"{base.name}.bias", weight.size).float()
        if self._config.lora_bias and self._config.targets(base.name):
            lora_bias = self._tensors.take(f"{base.name}.lora_B.bias", weight.size).float()
            bias = bias + lora_bias * self._config.scaling(base.name)
        # The kernels have added the base's bias by the time that the DoRA scale is applied.
        bias_delta = bias - (weight.base_bias if dora_scale is None else weight.base_bias * dora_scale)
        return bias_delta if bias_delta.any() else None

    def _parameters(self) -> dict[str, Tensor]:
        """Return the other parameters, such as norm weights, in which the adapter differs from the base."""
        replaced = {}
        for name, base in self._modules.parameters.items():
            module, _, kind = name.rpartition(".")
            if self._config.saves_bias(module) if kind == "bias" else self._config.saves(module):
                saved = self._tensors.take(name, *base.shape).to(base, copy=True)
                if not torch.equal(saved, base):
                    replaced[name] = saved
        if shared := replaced.keys() & self._modules.shared_parameters:
            raise LoadError(f"{self._tensors.source} changes {min(shared)}, which all rows of a batch share.")
        return replaced

    def _embedding_lora(self, a: Tensor, b: Tensor, scaling: float) -> EmbeddingLoRA:
        pack = self._kernels.pack_weight
        return EmbeddingLoRA(pack(a), pack(b), scaling)

    def _on_device(self, vector: Tensor | None) -> Tensor | None:
        return None if vector is None else vector.to(self._kernels.device)


def _initial_factors(method: str, weight: Tensor, rank: int, scaling: float) -> tuple[Tensor, Tensor]:
    """Return the A and B that PiSSA or OLoRA starts from, whose scaled product it takes out of `weight`."""
    if method == "olora":
        q, r = torch.linalg.qr(weight)
        return r[:rank], q[:, :rank]
    u, singular_values, vh = torch.linalg.svd(weight, full_matrices=False)
    return vh[:rank], u[:, :rank] * singular_values[:rank] / scaling
