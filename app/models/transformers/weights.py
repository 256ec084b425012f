"""Puts a checkpoint's weights into a transformers model that was built without any."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from app.errors import LoadError
from app.models.tensors import CheckpointTensors, reject_unused
from app.quantization.formats import Matrix

# By module, what reads the weight of each linear layer and of the token embedding, as [outputs, inputs].
MatrixReaders = dict[str, Callable[[], Matrix]]


def load_weights(model: Any, tensors: CheckpointTensors) -> MatrixReaders:
    """Load the parameters that stay in torch, and return readers of the rest. Tied weights share a reader."""
    embedding, lm_head = model.get_input_embeddings(), model.get_output_embeddings()
    # Subclasses of the linear layers are left alone, because they compute something else.
    modules = {
        n: m for n, m in model.named_modules() if type(m) in (nn.Linear, Conv1D) or m in (embedding, lm_head)
    }
    readers = (_load_quantized if tensors.matrices.saved_as else _load_floats)(model, modules, tensors)
    names = {module: name for name, module in modules.items()}
    readers.setdefault(names[lm_head], readers[names[embedding]])
    return readers


def _load_floats(model: Any, modules: dict[str, Any], tensors: CheckpointTensors) -> MatrixReaders:
    weights = _read_state_dict(tensors)
    model.load_state_dict(weights, assign=True)
    embedding, lm_head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = embedding.weight.data_ptr() == lm_head.weight.data_ptr()
    return {
        name: (module.weight.T if isinstance(module, Conv1D) else module.weight).detach
        for name, module in modules.items()
        if not (is_tied and module is lm_head)
    }


def _load_quantized(model: Any, modules: dict[str, Any], tensors: CheckpointTensors) -> MatrixReaders:
    """Take each weight by its name, because transformers would dequantise them all, or need a library."""
    saved_name = partial(_saved_name, tensors, model.base_model_prefix)
    lm_head = model.get_output_embeddings()
    readers = {}
    for name, module in modules.items():
        if (
            module is lm_head
            and model.config.tie_word_embeddings
            and saved_name(f"{name}.weight") not in tensors
        ):
            continue
        transposed = isinstance(module, Conv1D)
        shape = module.weight.shape[::-1] if transposed else module.weight.shape
        readers[name] = tensors.take_matrix(saved_name(f"{name}.weight"), *shape, transposed=transposed)
    others = {
        name: each for name, each in model.state_dict().items() if name.removesuffix(".weight") not in modules
    }
    weights = {name: tensors.take(saved_name(name), *each.shape) for name, each in others.items()}
    model.load_state_dict(weights, strict=False, assign=True)
    tensors.check_all_used(())
    return readers


def _saved_name(tensors: CheckpointTensors, prefix: str, name: str) -> str:
    """Return a parameter's name in the files. A multimodal model's may be in the older layout."""
    older = name.replace("model.language_model.", "language_model.model.")
    candidates = name, older, name.removeprefix(f"{prefix}."), f"language_model.{name}"
    return next((candidate for candidate in candidates if candidate in tensors), name)


def _read_state_dict(tensors: CheckpointTensors) -> dict[str, torch.Tensor]:
    """Return the state dict. Only transformers can map the names in the files to those of the modules."""
    folder = tensors.source
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=tensors.dtype,
        trust_remote_code=False,
        use_kernels=False,
        ignore_mismatched_sizes=True,  # so that a mismatch is reported, and we can name the tensor
        output_loading_info=True,
    )
    model, loading_info = loaded
    if missing := loading_info["missing_keys"]:
        raise LoadError(f"{folder} lacks the tensor {min(missing)}.")
    if mismatched := loading_info["mismatched_keys"]:
        name, found, expected = min(mismatched)
        raise LoadError(f"{name} in {folder} has the shape {list(found)}, not {list(expected)}.")
    reject_unused(folder, loading_info["unexpected_keys"])
    weights: dict[str, torch.Tensor] = model.state_dict()
    model.to("meta")  # or it would hold on to every weight until the next garbage collection
    return weights
