"""A state dict in a `.pt` file, in floating point or as int8 with scales."""

import io
import pickle
from pathlib import Path

import torch

from app.errors import LoadError
from app.sources.folders import write_atomically

State = dict[str, torch.Tensor]

WRAPPER = "model_state_dict"
QUANTIZED = "quantized"
SCALE = "._scale"


def read_state(path: Path) -> State:
    """The file's tensors, with any scales multiplied in. Nothing in the file is ever run."""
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

    quantized = content.pop(QUANTIZED, False)
    state: State = content.get(WRAPPER, content)
    if quantized:
        state = _dequantize(state)
    for key, value in state.items():
        if not isinstance(value, torch.Tensor):
            raise LoadError(
                f"'{key}' in {path} is a {type(value).__name__}, not a tensor. "
                f"A state dict that is saved with other things goes under '{WRAPPER}'."
            )
    return state


def write_state(state: State, path: Path, int8: bool) -> None:
    content = io.BytesIO()
    torch.save({WRAPPER: _quantize(state) if int8 else state, QUANTIZED: int8}, content)
    write_atomically(path, content.getvalue())


def _quantize(state: State) -> State:
    """Matrices get a scale for each row. Biases and norms are small and sensitive, and stay as they are."""
    stored = dict(state)
    for key, weight in state.items():
        if weight.is_floating_point() and weight.ndim >= 2 and weight.numel() and weight.isfinite().all():
            peaks = weight.float().abs().amax(dim=tuple(range(1, weight.ndim)), keepdim=True)
            scale = torch.where(peaks > 0, peaks / 127, 1.0)
            stored[key], stored[key + SCALE] = (weight / scale).round().to(torch.int8), scale
    return stored


def _dequantize(stored: State) -> State:
    state = dict(stored)
    for key, weight in stored.items():
        if key + SCALE not in stored or weight.dtype != torch.int8:
            continue
        scale = torch.as_tensor(state.pop(key + SCALE), dtype=torch.float32)
        if scale.ndim == 1:  # one for each row, where broadcasting would take them for columns
            scale = scale.reshape([-1] + [1] * (weight.ndim - 1))
        try:
            state[key] = weight * (scale.reshape([]) if scale.numel() == 1 else scale.expand_as(weight))
        except RuntimeError:
            raise LoadError(
                f"'{key}{SCALE}' has {scale.numel()} values, which do not fit the shape {list(weight.shape)}."
            ) from None
    return state
