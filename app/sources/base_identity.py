"""Identifies a base model by its name and a few of its weights, so that no adapter is put on another.

A fingerprint cannot do that: it changes with the file format, the quantisation and the settings.
"""

import base64
import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.errors import LoadError
from app.messages import BaseIdentity
from app.sources.model_names import ModelName
from app.sources.resolve import find_on_node, is_local

_NORM = "norm"  # the last one. Quantisers leave it as it is, and a full fine-tune changes it
_FINAL_NORM = re.compile(r"\D*\b(norm|ln_f|norm_f|final_layer_?norm|embedding_norm)\.weight")
_LAYER_MATRIX = re.compile(r"\D*\.(\d+)\.(\D+)\.weight")
_NOT_OF_THE_TEXT_MODEL = re.compile(r"vision|visual|audio|mtp|projector|connector")
_FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_NORM_VALUES, _MATRIX_VALUES, _MAX_MATRICES = 64, 16, 8


def identify(source: str, revision: str | None, folder: Path | None = None) -> BaseIdentity:
    """Describe a base model. It has samples of its weights only if its files are on this node."""
    with suppress(ArithmeticError, AttributeError, LoadError, LookupError, OSError, TypeError, ValueError):
        if folder := folder or find_on_node(source, revision):
            return BaseIdentity(source, revision, _read_samples(folder))
    return BaseIdentity(source, revision)


def is_named_base(name: str, base: BaseIdentity) -> bool | None:
    """Whether an adapter's `base_model_name_or_path` is `base` or a copy of it. None if nothing tells."""
    named = ModelName.parse(name)
    if name == base.source or named.matches(_name_of(base)):
        return True
    # A relative path meant a folder on the machine that trained the adapter.
    is_findable = Path(name).is_absolute() or not is_local(name)
    return _compare(identify(name, None) if is_findable else BaseIdentity(name), named, base)


def is_recorded_base(recorded: BaseIdentity, base: BaseIdentity) -> bool | None:
    """Whether `base` is the model that an adapter was added to, or a copy of it. None if nothing tells."""
    if not recorded.samples:
        recorded = identify(recorded.source, recorded.revision)
    verdict = _compare(recorded, _name_of(recorded), base)
    return True if verdict is None and recorded.source == base.source else verdict


def describe_change(generator: str, recorded: BaseIdentity, base: BaseIdentity, is_pushed: bool) -> str:
    """Say why an adapter is not served on its generator's present model, and what to do."""
    now = "has other weights now" if recorded.source == base.source else f"is now '{base.source}'"
    remedy = "promote it with `--ignore-base-mismatch`" if is_pushed else "load it again"
    return (
        f"It was added when '{generator}' was '{recorded.source}', and '{generator}' {now}. "
        f"Go back to that model or, to serve it here anyway, {remedy}."
    )


def _name_of(base: BaseIdentity) -> ModelName:
    return ModelName.parse(base.source, is_local(base.source))


def _compare(expected: BaseIdentity, name: ModelName, base: BaseIdentity) -> bool | None:
    """Weigh the evidence: float matrices decide, and of quantised copies only the names and the norm tell."""
    theirs = dict(base.samples)
    agree = {key: _are_close(values, theirs[key]) for key, values in expected.samples if key in theirs}
    if agree.keys() - {_NORM}:
        return all(agree.values())
    by_name = name.matches(base_name := _name_of(base))
    are_published = name.owner and base_name.owner and expected.source != base.source
    return by_name if are_published else agree.get(_NORM, by_name)


def _are_close(first: str, second: str) -> bool:
    """Whether two samples are equal, but for a rounding to 16 bits."""
    a, b = (np.frombuffer(base64.b64decode(each), "<f4") for each in (first, second))
    return a.shape == b.shape and bool(np.all(abs(a - b) <= np.maximum(abs(a), abs(b)) / 2**8 + 1e-6))


def _read_samples(folder: Path) -> tuple[tuple[str, str], ...]:
    """Return the first values of the final norm and, unless it is quantised, of the last layer's matrices."""
    is_quantized = "quantization_config" in json.loads((folder / "config.json").read_bytes())
    wanted, layers = {}, dict[int, dict[str, Any]]()
    for path in sorted(folder.glob("model*.safetensors")):
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, 2**27)))
        for name, tensor in header.items():
            if tensor.get("dtype") not in _FLOATS or _NOT_OF_THE_TEXT_MODEL.search(name):
                continue
            if _FINAL_NORM.fullmatch(name):
                wanted[_NORM] = path, 8 + length, tensor, _NORM_VALUES
            elif (found := _LAYER_MATRIX.fullmatch(name)) and len(tensor["shape"]) == 2 and not is_quantized:
                layer = layers.setdefault(int(found[1]), {})
                layer[f"{found[1]}.{found[2]}"] = path, 8 + length, tensor, _MATRIX_VALUES
    wanted |= dict(sorted(layers[max(layers)].items())[:_MAX_MATRICES]) if layers else {}
    return tuple((key, base64.b64encode(_read(*each).tobytes()).decode()) for key, each in wanted.items())


def _read(path: Path, start: int, tensor: dict[str, Any], count: int) -> NDArray[np.float32]:
    count, offset = min(count, math.prod(tensor["shape"])), start + tensor["data_offsets"][0]
    values = np.fromfile(path, _FLOATS[tensor["dtype"]], count, offset=offset)
    return (values.astype("<u4") << 16).view("<f4") if tensor["dtype"] == "BF16" else values.astype("<f4")
