"""A checkpoint's tensors by name, whether its layers are saved as floats or quantised."""

import json
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from app.errors import LoadError
from app.models.checkpoint import checkpoint_fingerprint, weight_files
from app.quantization.checkpoints import Shape, read_layer
from app.quantization.formats import FLOAT_DTYPES, Matrix, StoredMatrix, dense
from app.quantization.gguf_index import read_index
from app.quantization.quantizers import Quantizer, quantizer_for

_HALF_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16}
# The last parts of the names of tensors that only a quantised layer has.
_QUANTIZED_MARKS = (".qweight", ".weight_scale", ".weight_scale_inv", ".weight.absmax", ".SCB")
# Tensors that change nothing here: rotary frequencies, which are recomputed, and scales for an FP8 KV cache.
_UNNEEDED = ("rotary_emb.inv_freq", ".k_scale", ".v_scale", ".kv_scale")


class NamedTensors:
    """Tensors by name, each to be taken once. A missing, misshapen or unused tensor is a `LoadError`."""

    def __init__(self, source: Path) -> None:
        self.source = source
        self._readers: dict[str, Callable[[], Tensor]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def take(self, name: str, *shape: int) -> Tensor:
        """Remove and return a tensor, which must have this shape and a floating-point type."""
        return self._read_floats(name, self._pop(name), shape)

    def check_all_used(self, in_other_stages: Iterable[str]) -> None:
        """Raise if a tensor was not taken, unless its module belongs to another pipeline stage."""
        prefixes = tuple(f"{module}." for module in in_other_stages)
        reject_unused(self.source, (name for name in self._names() if not name.startswith(prefixes)))

    def _names(self) -> list[str]:
        return list(self._readers)

    def _pop(self, name: str) -> Callable[[], Tensor]:
        if name not in self._readers:
            raise LoadError(f"{self.source} lacks the tensor {name}.")
        return self._readers.pop(name)

    def _read_floats(self, name: str, read: Callable[[], Tensor], shape: tuple[int, ...]) -> Tensor:
        tensor = read()
        if tensor.shape != shape:
            raise LoadError(f"{name} in {self.source} has the shape {list(tensor.shape)}, not {list(shape)}.")
        if tensor.dtype not in FLOAT_DTYPES:
            raise LoadError(f"{name} in {self.source} is {tensor.dtype}, not float32, float16 or bfloat16.")
        return tensor


class MatrixSource:
    """Makes the `StoredMatrix`es of one model, quantised as the config asks.

    A model with any quantised weights is slow to pack, so its matrices get keys for the cache on disk.
    """

    def __init__(self, folder: Path, quantization: str | None) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        self.saved_as: dict[str, object] = config.get("quantization_config") or {}
        self._quantization = quantization
        self._num_layers = (config.get("text_config") or config).get("num_hidden_layers", 0)
        self._key = checkpoint_fingerprint(folder, quantization) if quantization or self.saved_as else None

    def quantizer(self, name: str, in_features: int) -> Quantizer | None:
        """Return what rounds the weight of the module `name`, if the config's `quantization` is set."""
        if self._quantization is None:
            return None
        return quantizer_for(self._quantization, name, in_features, self._num_layers)

    def stored(self, name: str, in_features: int, read: Callable[[], Matrix]) -> StoredMatrix:
        key = (self._key, name) if self._key else None
        quantize = self.quantizer(name, in_features)
        return StoredMatrix((lambda: quantize(dense(read()))) if quantize else read, key)


class CheckpointTensors(NamedTensors):
    """The tensors of a checkpoint. A quantised layer's several tensors count as its one `weight`."""

    def __init__(self, folder: Path, quantization: str | None = None) -> None:
        super().__init__(folder)
        self.matrices = MatrixSource(folder, quantization)
        self._quantized: dict[str, Callable[[Shape], Matrix]] = {}
        dtypes: set[torch.dtype] = set()
        for path in weight_files(folder):
            if path.suffix == ".bin":
                dtypes |= self._add_pickle(path)
            elif path.suffix == ".safetensors":
                dtypes |= self._add_safetensors(path)
        self.dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32  # holds them all without rounding

        if self.matrices.saved_as.get("quant_method") == "gguf":
            self._quantized = {name: partial(each.read, folder) for name, each in read_index(folder).items()}
        elif self.matrices.saved_as:
            self._gather_quantized_layers()

    def __contains__(self, name: str) -> bool:
        return name in self._readers or name in self._quantized

    def take(self, name: str, *shape: int) -> Tensor:
        return (
            dense(self.take_matrix(name, *shape)()) if name in self._quantized else super().take(name, *shape)
        )

    def take_matrix(self, name: str, *shape: int, transposed: bool = False) -> Callable[[], Matrix]:
        """Remove an `[out_features, in_features]` weight, and return a function that reads it.

        With `transposed`, it is saved the other way round unless it is quantised.
        """
        if name in self._quantized:
            return partial(self._read_quantized, name, self._quantized.pop(name), (shape[0], shape[1]))
        read = partial(self._read_floats, name, self._pop(name), shape[::-1] if transposed else shape)
        return (lambda: read().T) if transposed else read

    def _names(self) -> list[str]:
        """Return the names that are left, but for the biases of zeros that old GPTQ checkpoints have."""
        biases = [name for name in self._readers if self.matrices.saved_as and name.endswith(".bias")]
        zeros = {name for name in biases if not self._readers[name]().any()}
        return [name for name in (*self._readers, *self._quantized) if name not in zeros]

    def _read_quantized(self, name: str, read: Callable[[Shape], Matrix], shape: Shape) -> Matrix:
        try:
            return read(shape)
        except (OSError, ValueError) as error:
            raise LoadError(f"Cannot read the quantised {name} in {self.source}: {error}.") from error

    def _gather_quantized_layers(self) -> None:
        marked = [
            name.removesuffix(mark)
            for name in self._readers
            for mark in _QUANTIZED_MARKS
            if name.endswith(mark)
        ]
        for module in marked:
            names = [
                name for name in self._readers if name.startswith(f"{module}.") and name != f"{module}.bias"
            ]
            readers = {name.removeprefix(f"{module}."): self._readers.pop(name) for name in names}
            self._quantized[f"{module}.weight"] = partial(_read_layer, readers, self.matrices.saved_as)

    def _add_safetensors(self, path: Path) -> set[torch.dtype]:
        try:
            file = safe_open(path, framework="pt")
        except (OSError, SafetensorError) as error:
            raise LoadError(f"Cannot read {path}: {error}") from error
        names = file.keys()
        self._readers |= {name: partial(file.get_tensor, name) for name in names}
        return {_HALF_DTYPES.get(file.get_slice(name).get_dtype(), torch.float32) for name in names}

    def _add_pickle(self, path: Path) -> set[torch.dtype]:
        try:
            tensors = dict(
                torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            )
        except Exception as error:  # torch's own message advises running the pickle's code
            raise LoadError(f"Cannot read {path}: it is damaged, or no pickle of tensors alone.") from error
        self._readers |= {name: tensor.detach for name, tensor in tensors.items()}
        return {each.dtype if each.dtype in FLOAT_DTYPES else torch.float32 for each in tensors.values()}


def _read_layer(readers: dict[str, Callable[[], Tensor]], config: dict[str, object], shape: Shape) -> Matrix:
    tensors = {name: read() for name, read in readers.items() if not f".{name}".endswith(_UNNEEDED)}
    return read_layer(tensors, config, shape)


def reject_unused(source: Path, names: Iterable[str]) -> None:
    """Raise a `LoadError` if there are any `names`, which are tensors that nothing would use."""
    if unused := sorted(name for name in names if not name.endswith(_UNNEEDED)):
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise LoadError(f"{source} has tensors that would go unused: {unused[0]}{more}.")
