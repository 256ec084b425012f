"""Loads a router from a custom module, from examples, from a trained router or from a classifier."""

from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from app.config import RouterConfig
from app.encoders.logits import LogitHead
from app.encoders.models.custom_module import build_module
from app.encoders.models.files import model_files, module_folders
from app.encoders.models.quantized import quantize_linear_layers
from app.encoders.models.sentence_encoder import SentenceEncoder
from app.encoders.models.sequence_classifier import LogitEncoder
from app.encoders.models.tokenizer import copy_backend
from app.encoders.models.vocabulary import load_tokenizer
from app.encoders.router import storage
from app.encoders.router.dataset import RouterDataset
from app.encoders.router.eager_runner import EagerRunner
from app.encoders.router.examples import conflict_warnings, read_examples
from app.encoders.router.fitting import fit_head
from app.encoders.router.heads import TrainedHead
from app.encoders.router.inputs import RouterInputSpec, RouterTokenizer
from app.errors import LoadError
from app.quantization.formats import dtype_name
from app.sources import fingerprint
from app.sources.encoder_adapters import encoder_folder

EncoderT = TypeVar("EncoderT", SentenceEncoder, LogitEncoder)


class RouterModel(NamedTuple):
    """The parts of a loaded router, whatever it was loaded from."""

    tokenizer: RouterTokenizer
    eager: EagerRunner
    head: LogitHead | TrainedHead
    head_key: object = None  # its repr goes into the fingerprint, where the weights do not determine the head
    min_confidence: float | None = None
    warnings: tuple[str, ...] = ()


def load_router_model(
    config: RouterConfig, folder: Path, device: torch.device, dtype: torch.dtype
) -> RouterModel:
    source = encoder_folder(folder)
    if config.factory:
        return _from_factory(config, source, device, dtype)

    def load(encoder_class: type[EncoderT]) -> tuple[EncoderT, EagerRunner]:
        encoder = encoder_class.load(source, device, dtype, config.trust_remote_code)
        quantize_linear_layers(encoder.transformer, config, device)
        weights_key = fingerprint(model_files(source), dtype_name(dtype), config.quantization)
        return encoder, EagerRunner(encoder, weights_key, device, dtype)

    if config.examples:
        examples = sorted(set(read_examples(config.examples)))
        encoder, eager = load(SentenceEncoder)
        data = RouterDataset.from_examples(examples, encoder, config)
        head = fit_head(data, data.embed(encoder))
        return RouterModel(data.tokenizer, eager, head, examples, warnings=conflict_warnings(examples))

    if storage.is_router(folder):
        head, min_confidence = storage.read_head(folder)
        encoder, eager = load(SentenceEncoder)
        head_key = fingerprint([folder / storage.MANIFEST, folder / storage.HEAD])
        tokenizer = RouterTokenizer.for_encoder(encoder, config, head.spec)
        return RouterModel(tokenizer, eager, head, head_key, min_confidence)

    classifier, eager = load(LogitEncoder)
    tokenizer = RouterTokenizer.for_encoder(classifier, config, RouterInputSpec())
    logit_head = LogitHead.from_config(classifier.transformer.config)
    padding = classifier.head_pad_id, classifier.is_unbatched
    return RouterModel(tokenizer, eager, logit_head, padding)


def _from_factory(
    config: RouterConfig, folder: Path, device: torch.device, dtype: torch.dtype
) -> RouterModel:
    if len(set(config.labels)) < len(config.labels):
        raise LoadError(f"`labels` has a name twice: {config.labels}.")
    pretrained = load_tokenizer(module_folders(folder)[0], config.trust_remote_code)
    spec = RouterInputSpec(uses_history=True, default_features=(0.0,) * config.features)
    max_length = min(pretrained.model_max_length, max(config.buckets))
    tokenizer = RouterTokenizer(copy_backend(pretrained), pretrained.pad_token_id, max_length, spec)

    module, module_fingerprint = build_module(config)
    weights_key = fingerprint([], module_fingerprint, dtype_name(dtype), config.features)
    eager = EagerRunner(module.to(device, dtype), weights_key, device, dtype, takes_features=True)
    head_key = fingerprint([], config.labels, pretrained.backend_tokenizer.to_str())
    return RouterModel(tokenizer, eager, LogitHead(tuple(config.labels)), head_key)
