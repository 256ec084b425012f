"""The four things that a router can be made from, each loaded into the same parts."""

from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoTokenizer

from app.config import RouterConfig
from app.devices import dtype_name
from app.encoders.classifier.logit_encoder import LogitEncoder
from app.encoders.classifier.network import EagerNetwork
from app.encoders.custom import build_module
from app.encoders.examples import read_examples
from app.encoders.models.checkpoints import model_files, module_folders, refuse_empty_tokenizer
from app.encoders.models.encoder import Encoder
from app.encoders.models.sentence_encoder import SentenceEncoder
from app.encoders.router import saved
from app.encoders.router.heads import LogitHead, TrainedHead, checkpoint_head
from app.encoders.router.turns import Context, TurnTokenizer, tokenizer_for
from app.encoders.training.dataset import Dataset
from app.encoders.training.fitting import fit_head
from app.errors import LoadError
from app.sources import fingerprint


class RouterModel(NamedTuple):
    tokenizer: TurnTokenizer
    network: EagerNetwork
    head: LogitHead | TrainedHead
    head_identity: object = None  # what decides the head, if the network's weights do not
    min_confidence: float | None = None


def load_router_model(
    config: RouterConfig, folder: Path, device: torch.device, dtype: torch.dtype
) -> RouterModel:
    source = saved.encoder_folder(folder)
    if config.factory:
        return _from_factory(config, source, device, dtype)

    def load(kind: type[SentenceEncoder | LogitEncoder]) -> tuple[Encoder, EagerNetwork]:
        encoder = kind.load(source, device, dtype, config.trust_remote_code)
        return encoder, EagerNetwork(
            encoder, fingerprint(model_files(source), dtype_name(dtype)), device, dtype
        )

    if config.examples:
        examples = sorted(set(read_examples(config.examples)))
        encoder, network = load(SentenceEncoder)
        data = Dataset.of(examples, tokenizer_for(encoder, config, Context.of(examples)))
        return RouterModel(data.tokenizer, network, fit_head(data, data.vectors(encoder)), examples)

    if saved.is_router(folder):
        head, threshold = saved.read_head(folder)
        encoder, network = load(SentenceEncoder)
        identity = fingerprint([folder / saved.MANIFEST, folder / saved.HEAD])
        return RouterModel(tokenizer_for(encoder, config, head.context), network, head, identity, threshold)

    encoder, network = load(LogitEncoder)
    tokenizer = tokenizer_for(encoder, config, Context())
    return RouterModel(tokenizer, network, checkpoint_head(encoder.transformer.config))


def _from_factory(
    config: RouterConfig, folder: Path, device: torch.device, dtype: torch.dtype
) -> RouterModel:
    if len(set(config.labels)) < len(config.labels):
        raise LoadError(f"`labels` has a name twice: {config.labels}.")
    source = AutoTokenizer.from_pretrained(
        module_folders(folder)[0], trust_remote_code=config.trust_remote_code
    )
    refuse_empty_tokenizer(source)
    context = Context(history=True, default_features=(0.0,) * config.features)
    tokenizer = TurnTokenizer(source, min(source.model_max_length, max(config.buckets)), context)

    module, weights = build_module(config)
    weights = fingerprint([], weights, dtype_name(dtype), config.features)
    network = EagerNetwork(module.to(device, dtype), weights, device, dtype, takes_features=True)
    identity = fingerprint([], config.labels, source.backend_tokenizer.to_str())
    return RouterModel(tokenizer, network, LogitHead(tuple(config.labels)), identity)
