"""An adapter's embedding and head, before their LoRA pairs: their size, and the rows that are its own."""

import torch
from torch import Tensor

from app.errors import LoadError
from app.lora.config import AdapterConfig
from app.lora.tensors import SavedTensors
from app.lora.weight import Weight
from app.models.interface import Decoder, Modules


def read_vocabulary(config: AdapterConfig, tensors: SavedTensors, decoder: Decoder) -> tuple[Weight, Weight]:
    modules = decoder.modules
    size = _size(config, tensors, modules)
    saved, trained = _saved_tables(config, tensors, modules, size), _trained_rows(config, tensors, modules)
    embedding, head = (Weight(decoder.kernels, base, size) for base in (modules.embedding, modules.head))
    for table in (embedding, head):
        name = table.base.name
        if name in modules.elsewhere:
            continue
        if name in saved:
            table.adopt(saved[name])
        if name in trained:
            table.overwrite(*trained[name])
        if not table.is_complete:
            raise LoadError(
                f"{tensors.path} has {size} tokens and the base {table.base.outputs}, but it lacks the new "
                f"rows of {name}. Put that module in `modules_to_save`."
            )
    return embedding, head


def _size(config: AdapterConfig, tensors: SavedTensors, modules: Modules) -> int:
    """PEFT does not record that a vocabulary was resized, so the shapes must tell."""
    embedding, head = modules.embedding.name, modules.head.name
    witnesses = {
        f"{embedding}.weight": 0,
        f"{head}.weight": 0,
        f"{embedding}.lora_embedding_A": 1,
        f"{head}.lora_B.weight": 0,
    }
    needed = max((token + 1 for tokens in config.trained_tokens.values() for token in tokens), default=1)
    for name, axis in witnesses.items():
        if name in tensors and len(shape := tensors.shape(name)) == 2:
            if shape[axis] < needed:
                raise LoadError(f"{name} in {tensors.path} has {shape[axis]} tokens, and needs {needed}.")
            return shape[axis]
    return max(needed, modules.head.outputs)


def _saved_tables(
    config: AdapterConfig, tensors: SavedTensors, modules: Modules, size: int
) -> dict[str, Tensor]:
    """Those that were trained whole, and those that PEFT saved because they were resized or targeted."""
    tables = modules.embedding, modules.head
    saved = {
        table.name: tensors.take(f"{table.name}.weight", size, table.inputs)
        for table in tables
        if config.saves(table.name) or f"{table.name}.weight" in tensors
    }
    # A module that is trained whole is a copy, which is tied to nothing.
    shared = [weight for name, weight in saved.items() if modules.tied and not config.saves(name)]
    if not shared:
        return saved
    if not torch.equal(shared[0], shared[-1]):
        raise LoadError(f"{tensors.path} has a head that differs from its embedding, but the base ties them.")
    return {table.name: saved.get(table.name, shared[0]) for table in tables}


def _trained_rows(
    config: AdapterConfig, tensors: SavedTensors, modules: Modules
) -> dict[str, tuple[Tensor, Tensor]]:
    """The token ids and their rows, which replace the table's, though PEFT calls them a delta."""
    embedding, head, tokens = modules.embedding, modules.head, config.trained_tokens
    # A tied head follows the embedding, unless it trains other tokens.
    follows = modules.tied and embedding.name in tokens and len(set(map(tuple, tokens.values()))) == 1
    trained = {}
    for table in [embedding] if follows else [embedding, head]:
        if ids := tokens.get(table.name):
            rows = tensors.take(f"{table.name}.trainable_tokens_delta", len(ids), table.inputs)
            trained[table.name] = torch.tensor(ids), rows
    if follows:
        _, rows = trained[head.name] = trained[embedding.name]
        copy = f"{head.name}.trainable_tokens_delta"
        if copy in tensors and not torch.equal(tensors.take(copy, *rows.shape), rows):
            raise LoadError(f"{copy} in {tensors.path} differs from the embedding's, but the base ties them.")
    if twice := [name for name in trained if config.saves(name)]:
        raise LoadError(f"{config.path} trains {twice[0]} both whole and by `trainable_token_indices`.")
    return trained
