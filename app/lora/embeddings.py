"""Reads what an adapter changes in the embedding and the LM head, apart from LoRA matrices."""

import torch
from torch import Tensor

from app.errors import LoadError
from app.lora.adapted_weight import AdaptedWeight
from app.lora.config import PeftAdapterConfig
from app.lora.tensors import AdapterTensors
from app.models.interface import Adaptable, NamedModules


def read_embeddings(
    config: PeftAdapterConfig, tensors: AdapterTensors, decoder: Adaptable
) -> tuple[AdaptedWeight, AdaptedWeight]:
    """Return the adapter's embedding and LM head, with its vocabulary size and its trained rows."""
    modules = decoder.modules
    size = _vocab_size(config, tensors, modules)
    saved, trained = _saved_weights(config, tensors, modules, size), _trained_rows(config, tensors, modules)
    embedding, lm_head = (
        AdaptedWeight(decoder.kernels, base, size) for base in (modules.embedding, modules.lm_head)
    )
    for table in (embedding, lm_head):
        name = table.base.name
        if name in modules.in_other_stages:
            continue
        if name in saved:
            table.load_saved(saved[name])
        if name in trained:
            table.overwrite(*trained[name])
        if not table.is_complete:
            raise LoadError(
                f"{tensors.source} has {size} tokens and the base {table.base.out_features}, but it "
                f"lacks the new rows of {name}. Put that module in `modules_to_save`."
            )
    return embedding, lm_head


def _vocab_size(config: PeftAdapterConfig, tensors: AdapterTensors, modules: NamedModules) -> int:
    """Infer the adapter's vocabulary size from its shapes, because PEFT does not record a resize."""
    embedding, lm_head = modules.embedding.name, modules.lm_head.name
    vocab_axes = {
        f"{embedding}.weight": 0,
        f"{lm_head}.weight": 0,
        f"{embedding}.lora_embedding_A": 1,
        f"{lm_head}.lora_B.weight": 0,
    }
    needed = max((token + 1 for tokens in config.trained_tokens.values() for token in tokens), default=1)
    for name, axis in vocab_axes.items():
        if name in tensors and len(shape := tensors.shape(name)) == 2:
            if shape[axis] < needed:
                raise LoadError(f"{name} in {tensors.source} has {shape[axis]} tokens, and needs {needed}.")
            return shape[axis]
    return max(needed, modules.lm_head.out_features)


def _saved_weights(
    config: PeftAdapterConfig, tensors: AdapterTensors, modules: NamedModules, size: int
) -> dict[str, Tensor]:
    """Return the weights that PEFT saved whole, because they were fully trained, resized or targeted."""
    tables = modules.embedding, modules.lm_head
    saved = {
        table.name: tensors.take(f"{table.name}.weight", size, table.in_features)
        for table in tables
        if config.saves(table.name) or f"{table.name}.weight" in tensors
    }
    # A module in `modules_to_save` is a copy, which is no longer tied.
    shared = [weight for name, weight in saved.items() if modules.tied and not config.saves(name)]
    if not shared:
        return saved
    if not torch.equal(shared[0], shared[-1]):
        raise LoadError(
            f"{tensors.source} has a head that differs from its embedding, but the base ties them."
        )
    return {table.name: saved.get(table.name, shared[0]) for table in tables}


def _trained_rows(
    config: PeftAdapterConfig, tensors: AdapterTensors, modules: NamedModules
) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the trained token ids and their rows. These replace rows, though PEFT calls them a delta."""
    embedding, lm_head, tokens = modules.embedding, modules.lm_head, config.trained_tokens
    # A tied LM head shares the embedding's trained rows, unless it trains other tokens.
    is_tied = modules.tied and embedding.name in tokens and len(set(map(tuple, tokens.values()))) == 1
    trained = {}
    for table in [embedding] if is_tied else [embedding, lm_head]:
        if ids := tokens.get(table.name):
            rows = tensors.take(f"{table.name}.trainable_tokens_delta", len(ids), table.in_features)
            trained[table.name] = torch.tensor(ids), rows
    if is_tied:
        _, rows = trained[lm_head.name] = trained[embedding.name]
        copy = f"{lm_head.name}.trainable_tokens_delta"
        if copy in tensors and not torch.equal(tensors.take(copy, *rows.shape), rows):
            raise LoadError(
                f"{copy} in {tensors.source} differs from the embedding's, but the base ties them."
            )
    if twice := [name for name in trained if config.saves(name)]:
        raise LoadError(f"{config.path} trains {twice[0]} both whole and by `trainable_token_indices`.")
    return trained
