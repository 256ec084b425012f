"""A base model on our kernels, with all that its own task and its adapters' tasks are built from."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from tokenizers import normalizers
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase

from app.config import EncoderConfig
from app.encoders.models.dtypes import pick_encoder_dtype
from app.encoders.models.files import model_files
from app.encoders.models.vocabulary import fit_vocabulary, load_tokenizer
from app.encoders.native import decoder
from app.encoders.native.backbone import Backbone
from app.encoders.native.bert import Bert, DistilBert, Electra, MPNet, Roberta
from app.encoders.native.modernbert import ModernBert
from app.encoders.native.runner import NativeRunner
from app.encoders.native.saved_modules import NotNativeError, SavedModules, read_json
from app.errors import LoadError
from app.kernels.devices import pick_device
from app.kernels.encoder import EncoderKernels, TorchEncoderKernels
from app.kernels.interface import PackedWeight
from app.messages import BaseIdentity
from app.models.interface import LoadOptions
from app.models.lora_weights import LoRAWeights
from app.models.tensors import CheckpointTensors
from app.quantization.formats import StoredMatrix, dtype_name
from app.sources import fetch, fingerprint
from app.sources.adapter_files import CONFIG
from app.sources.base_identity import identify
from app.sources.encoder_adapters import is_only_adapter

BACKBONES: dict[str, type[Backbone]] = {
    "bert": Bert,
    "distilbert": DistilBert,
    "electra": Electra,
    "modernbert": ModernBert,
    "mpnet": MPNet,
    **dict.fromkeys(["camembert", "roberta", "xlm-roberta"], Roberta),
    **dict.fromkeys(decoder.MODEL_TYPES, decoder.DecoderBackbone),
}


@dataclass(frozen=True)
class FineTune:
    """What a task needs beside the backbone. The base model has one, and an adapter replaces parts of it."""

    fingerprint: str
    saved: SavedModules
    config: Any  # of transformers, for its labels and its `pad_token_id`
    tokenizer: PreTrainedTokenizerBase  # which is never called, so that its backend can be shared
    tokenizer_length: int
    chat_template: Any
    head_weights: dict[str, Tensor]  # those of the backbone's `classifier` and `language_head`
    lora: LoRAWeights | None = None


class NativeModel:
    """A backbone and its runner. The constructor raises `NotNativeError` before it reads any weights."""

    def __init__(self, config: EncoderConfig, folder: Path, threads: int, identity: BaseIdentity) -> None:
        self.config, self.folder, self.identity = config, folder, identity
        saved = SavedModules.read(folder)
        family, model_config = find_family(saved.folder, config)
        kernels = _kernels_for(config, folder, threads)
        quantization = config.quantization and "rotated int8"
        options = LoadOptions(quantization, may_round_floats=config.arithmetic == "fast")
        settings = dtype_name(kernels.activation_dtype), quantization, config.arithmetic
        self._files = fingerprint(model_files(folder))
        self.backbone = family(model_config, saved.folder, kernels, options)
        self.runner = NativeRunner(self.backbone, threads if kernels.device.type == "cpu" else 1)

        tokenizer = self.load_tokenizer(
            saved.folder, saved, model_config.vocab_size, config.trust_remote_code
        )
        self.base = FineTune(
            fingerprint([], self._files, *settings),
            saved,
            model_config,
            tokenizer,
            tokenizer.model_max_length,
            tokenizer.chat_template,
            self._read_head_weights(self.backbone.open(saved.folder, LoadOptions())),
        )

    @classmethod
    def of_source(cls, config: EncoderConfig, folder: Path, threads: int) -> Self:
        """Load the model in a folder or, if that holds only an adapter, the model that it was trained on."""
        source, revision = config.source, config.revision
        if is_only_adapter(folder):
            fields = read_json(folder / CONFIG)
            source, revision = fields.get("base_model_name_or_path") or "", fields.get("revision")
            if not source:
                raise LoadError(f"{folder / CONFIG} names no base model. List it under a model's `adapters`.")
            folder = fetch(source, revision)
        return cls(config, folder, threads, identify(source, revision, folder))

    def load_tokenizer(
        self, folder: Path, saved: SavedModules, vocab_size: int, trust_remote_code: bool
    ) -> PreTrainedTokenizerBase:
        loaded = load_tokenizer(folder, trust_remote_code, self.backbone.config)
        tokenizer = fit_vocabulary(loaded, vocab_size)
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        if saved.transformer.get("do_lower_case"):
            backend.normalizer = normalizers.Sequence(
                [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
            )
        return tokenizer

    def reopen(self) -> CheckpointTensors:
        """Open the base model's checkpoint again, or raise if that is no longer what was loaded."""
        if fingerprint(model_files(self.folder)) != self._files:
            raise LoadError(
                f"The files in {self.folder} have changed since they were loaded. Reload the model."
            )
        return self.backbone.open(self.base.saved.folder, LoadOptions())

    def output_layer(self) -> tuple[Tensor, Tensor | None]:
        """Return the weight and the bias that give a logit for each token. They are mapped from the file."""
        tensors, layer, embedding = (
            self.reopen(),
            self.backbone.language_head[-1],
            self.backbone.modules.embedding,
        )
        name = f"{layer.name}.weight"
        if name not in tensors and getattr(self.backbone.config, "tie_word_embeddings", False):
            name = f"{embedding.name.removeprefix(self.backbone.prefix)}.weight"
        weight = tensors.take(name, embedding.out_features, embedding.in_features)
        shared = f"{layer.name.rpartition('.')[0]}.bias"  # BERT and RoBERTa keep it in the parent
        bias = shared if shared in tensors else f"{layer.name}.bias"
        return weight, tensors.take(bias, len(weight)).float() if layer.has_bias else None

    @cached_property
    def packed_output_layer(self) -> PackedWeight:
        weight, bias = self.output_layer()
        return self.backbone.kernels.load_weight([StoredMatrix(lambda: weight)], bias)

    def _read_head_weights(self, tensors: CheckpointTensors) -> dict[str, Tensor]:
        layers = (*self.backbone.classifier, *self.backbone.language_head[:-1])
        names = {f"{layer.name}.{kind}" for layer in layers for kind in ("weight", "bias")}
        return {
            name: tensors.take(name, *tensors.shape(name)).to(
                self.backbone.kernels.device, torch.float32, copy=True
            )
            for name in names
            if name in tensors
        }


def find_family(folder: Path, config: EncoderConfig) -> tuple[type[Backbone], PreTrainedConfig]:
    fields = read_json(folder / "config.json")
    if (family := BACKBONES.get(fields.get("model_type", ""))) is None:
        raise NotNativeError(f"its architecture is '{fields.get('model_type')}'")
    if fields.get("auto_map") and config.trust_remote_code:
        raise NotNativeError("it has code of its own")
    if fields.get("quantization_config") or (folder / CONFIG).exists():
        raise NotNativeError("its checkpoint is quantised, or has an adapter in it")
    model_config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if not family.supports(model_config):
        raise NotNativeError(f"it is an unusual kind of '{model_config.model_type}'")
    return family, model_config


def _kernels_for(config: EncoderConfig, folder: Path, threads: int) -> EncoderKernels:
    device = pick_device(config)
    dtype = pick_encoder_dtype(config, device, folder)
    if device.type == "cpu" and dtype == torch.float32:
        from app.kernels.cpu.encoder import CpuEncoderKernels  # importing it compiles code

        return CpuEncoderKernels(threads, fast=config.arithmetic == "fast")
    if config.quantization:
        raise LoadError("An encoder's `quantization: int8` needs `device: cpu` and float32.")
    return TorchEncoderKernels(device, dtype)
