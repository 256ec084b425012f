"""Reads, writes and hashes steering files: ds4's matrices and llama.cpp's control vectors."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from app.config import SteeringConfig
from app.errors import LoadError
from app.sources.digests import fingerprint
from app.sources.resolve import fetch_file

# What a layer's attention or FFN adds to the residual stream, or that stream at the layer's end.
Site: TypeAlias = Literal["attention", "ffn", "residual"]
Vectors: TypeAlias = NDArray[np.float32]  # [layers, hidden]
Shape: TypeAlias = tuple[int, int]

_TENSOR_NAME = re.compile(r"direction\.([0-9]+)(\..*)?")


@dataclass(frozen=True, eq=False)
class Direction:
    """A vector for each layer. It is added at the site `residual`, and projected out at the others."""

    vectors: Vectors
    sites: tuple[Site, ...]

    @property
    def digest(self) -> str:
        """A hash of the vectors and the sites."""
        return fingerprint([], hashlib.sha256(self.vectors.tobytes()).hexdigest(), self.sites)


def read_direction(config: SteeringConfig, shape: Shape) -> Direction:
    """Read a steering file of either format for a model of `[layers, hidden]`."""
    path = fetch_file(config.source)
    try:
        with path.open("rb") as file:
            is_control_vector = file.read(4) == b"GGUF" or path.suffix == ".gguf"
        if not is_control_vector:
            direction = Direction(_read_matrix(path, shape), tuple(sorted(set(config.sites))))
        elif "attention" in config.sites:
            raise ValueError(
                "is a control vector, which is added to the residual stream and takes no `sites`"
            )
        else:
            direction = Direction(_read_control_vector(path, shape), ("residual",))
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise LoadError(f"{path} {error}.") from None
    if len(damaged := np.flatnonzero(~np.isfinite(direction.vectors).all(axis=1))):
        raise LoadError(f"{path} has NaN or infinity in layer {damaged[0]}.")
    return direction


def write_direction(path: Path, direction: Direction, model_type: str) -> None:
    """Write a direction for the residual stream as a control vector, and any other as a flat matrix."""
    if direction.sites != ("residual",):
        direction.vectors.astype("<f4").tofile(path)
        return
    from gguf import GGUFWriter

    layers = np.flatnonzero(direction.vectors.any(axis=1))
    writer = GGUFWriter(path, "controlvector")
    writer.add_string("controlvector.model_hint", model_type)
    writer.add_int32("controlvector.layer_count", len(layers))
    for layer in layers:
        writer.add_tensor(f"direction.{layer}", direction.vectors[layer])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _read_matrix(path: Path, shape: Shape) -> Vectors:
    """Read ds4's format, which has no header. As in ds4, the rows are not normalised."""
    (layers, hidden), size = shape, path.stat().st_size
    if size % 4:
        raise ValueError(f"has {size} bytes, and is neither GGUF nor a float32 matrix of {list(shape)}")
    if (count := size // 4) != layers * hidden:
        guesses = [[count // hidden, hidden], [layers, count // layers], [count]]
        raise _wrong_shape(next(each for each in guesses if np.prod(each) == count), shape)
    return np.fromfile(path, "<f4").reshape(shape)


def _read_control_vector(path: Path, shape: Shape) -> Vectors:
    """Read llama.cpp's format. `direction.N` is for layer N, counted from 0, and a missing layer is zero."""
    from gguf import GGMLQuantizationType, GGUFReader

    try:
        reader = GGUFReader(path)
    except (ValueError, LookupError, OverflowError) as error:
        raise ValueError(f"is no whole GGUF file: {error}") from None
    # Some forks of llama.cpp and ds4 keep projections in this format, and mark them with such a key.
    for key, field in reader.fields.items():
        if key.endswith(".mode") and field.contents() != "add":
            raise ValueError(f"has `{key}: {field.contents()}`, but a control vector can only be added")
    rows = []
    for tensor in reader.tensors:
        if not (name := _TENSOR_NAME.fullmatch(tensor.name)):
            raise ValueError(f"is no control vector: it has the tensor '{tensor.name}'")
        if int(name[1]) == 0:
            raise ValueError("has `direction.0`, but llama.cpp's control vectors start at layer 1")
        if tensor.tensor_type != GGMLQuantizationType.F32 or tensor.n_elements != tensor.shape[0]:
            raise ValueError(f"has a '{tensor.name}' that is no float32 vector")
        rows.append((int(name[1]), tensor.data.flatten()))
    if not rows:
        raise ValueError("is no control vector: it has no tensors")
    vectors, num_layers = np.zeros(shape, np.float32), 1 + max(layer for layer, _ in rows)
    for layer, row in rows:
        if num_layers > shape[0] or len(row) != shape[1]:
            raise _wrong_shape([num_layers, len(row)], shape)
        vectors[layer] += row
    return vectors


def _wrong_shape(found: list[int], shape: Shape) -> ValueError:
    return ValueError(f"has the shape {found}, but this model's layers and hidden size are {list(shape)}")
