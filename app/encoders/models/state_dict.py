"""Reads and writes a custom module's `.pt` checkpoint, in floating point or as int8 with scales."""

import io
import pickle
from pathlib import Path

import torch

from app.errors import LoadError
from app.sources.folders import write_atomically

StateDict = dict[str, torch.Tensor]

STATE_DICT_KEY = "model_state_dict"
QUANTIZED_KEY = "quantized"
SCALE_SUFFIX = "._scale"


def read_state(path: Path) -> StateDict:
    """Return the file's tensors, dequantized. It never runs code from the file."""
    if not path.is_file():
        raise LoadError(f"There is no checkpoint file {path}.")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # torch's own message advises turning the check off
        raise LoadError(
            f"{path} is damaged, or holds objects other than tensors and plain values, which could run code. "
            "Save `module.state_dict()`."
        ) from None
    if not isinstance(content, dict):
        raise LoadError(f"{path} holds a {type(content).__name__}, not a state dict.")

    quantized = content.pop(QUANTIZED_KEY, False)
    state: StateDict = content.get(STATE_DICT_KEY, content)
    if quantized:
        state = _dequantize(state)
    for key, value in state.items():
        if not isinstance(value, torch.Tensor):
            raise LoadError(
                f"'{key}' in {path} is a {type(value).__name__}, not a tensor. "
                f"A state dict that is saved with other things goes under '{STATE_DICT_KEY}'."
            )
    return state


def write_state(state: StateDict, path: Path, int8: bool) -> None:
    content = io.BytesIO()
    torch.save({STATE_DICT_KEY: _quantize(state) if int8 else state, QUANTIZED_KEY: int8}, content)
    write_atomically(path, content.getvalue())


def _quantize(state: StateDict) -> StateDict:
    """Quantize matrices with a scale per row. Biases and norms are small and sensitive, and are kept."""
    stored = dict(state)
    for key, weight in state.items():
        if weight.is_floating_point() and weight.ndim >= 2 and weight.numel() and weight.isfinite().all():
            absmax = weight.float().abs().amax(dim=tuple(range(1, weight.ndim)), keepdim=True)
            scale = torch.where(absmax > 0, absmax / 127, 1.0)
            stored[key], stored[key + SCALE_SUFFIX] = (weight / scale).round().to(torch.int8), scale
    return stored


def _dequantize(stored: StateDict) -> StateDict:
    state = dict(stored)
    for key, weight in stored.items():
        if (scale_key := key + SCALE_SUFFIX) not in stored or weight.dtype != torch.int8:
            continue
        scale = torch.as_tensor(state.pop(scale_key), dtype=torch.float32)
        if scale.ndim == 1:  # one for each row, where broadcasting would take them for columns
            scale = scale.reshape([-1] + [1] * (weight.ndim - 1))
        try:
            state[key] = weight * (scale.reshape([]) if scale.numel() == 1 else scale.expand_as(weight))
        except RuntimeError:
            raise LoadError(
                f"'{scale_key}' has {scale.numel()} values, which do not fit the shape {list(weight.shape)}."
            ) from None
    return state
