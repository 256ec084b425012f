"""A checkpoint's tensors by name, whether its layers are saved as floats or quantised."""

import json
import re
import zipfile
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from app.errors import LoadError
from app.models.checkpoint import weight_files
from app.models.interface import LoadOptions
from app.quantization.checkpoints import Shape, read_layer
from app.quantization.formats import FLOAT_DTYPES, Matrix, StoredMatrix, dense
from app.quantization.gguf_index import read_index, reader_versions
from app.quantization.quantizers import Quantizer, quantizer_for
from app.sources import fingerprint

_HALF_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16}
# The last parts of the names of tensors that only a quantised layer has.
_QUANTIZED_MARKS = (".qweight", ".weight_scale", ".weight_scale_inv", ".weight.absmax", ".SCB")
# Tensors that change nothing here: rotary frequencies, which are recomputed, and scales for FP8 activations.
_UNNEEDED = ("rotary_emb.inv_freq", ".k_scale", ".v_scale", ".kv_scale", ".input_scale", "activation_scale")

Renames = Sequence[tuple[str, str]]  # regular expressions, and what replaces each
_VISION_MODULES = "vision_tower|vision_model|visual|multi_modal_projector|connector|embed_vision"
# The towers of a multimodal model, which take no part in a prompt of text.
NOT_FOR_TEXT = re.compile(rf"(model\.)?({_VISION_MODULES}|audio_tower|embed_audio)\.")
FOR_VISION = re.compile(rf"(model\.)?({_VISION_MODULES})\.")
# From the names of a vision tower's tensors in older layouts to today's.
TO_VISION_TOWER: Renames = (
    (rf"^(?=({_VISION_MODULES})\.)", "model."),
    (r"^model\.vision_tower\.vision_model\.", "model.vision_tower."),
)
_TO_TEXT_MODEL: Renames = (
    (r"^(model\.)?language_model\.(?=lm_head|mtp)", ""),
    (r"^(model\.)?(language|text)_model\.(model\.)?", "model."),
    (r"^(?=(layers|embed_tokens|norm)\.)", "model."),  # a model that was saved without its head
)
# The suffixes of a quantised stack's tensors, and what such a tensor is called in a single layer.
_STACK_TENSORS = {
    "": "weight",
    "_blocks": "weight",
    "_scales": "weight_scale",
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale_inv",
}


class NamedTensors:
    """Tensors by name, each to be taken once. A missing, misshapen or unused tensor is a `LoadError`."""

    def __init__(self, source: Path) -> None:
        self.source = source
        self._readers: dict[str, Callable[[], Tensor]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def shape(self, name: str) -> torch.Size:
        return self._readers[name]().shape

    def take(self, name: str, *shape: int) -> Tensor:
        """Remove and return a tensor, which must have this shape and a floating-point type."""
        return self._read_floats(name, self._pop(name), shape)

    def take_indices(self, name: str, count: int, *shape: int) -> Tensor:
        """Remove and return a tensor of this shape, whose values must be integers below `count`."""
        table = self._pop(name)()
        if table.shape != shape or table.is_floating_point() or not 0 <= table.min() <= table.max() < count:
            raise LoadError(f"{name} in {self.source} is not {list(shape)} integers from 0 to {count - 1}.")
        return table.to(torch.long, copy=True)

    def check_all_used(self, except_in: Iterable[str]) -> None:
        """Raise if a tensor was not taken, unless it is in one of some modules."""
        prefixes = tuple(f"{module}." for module in except_in)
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

    Quantised or rounded weights are slow to pack, so their matrices get keys for the cache on disk.
    """

    def __init__(self, folder: Path, files: list[Path], options: LoadOptions) -> None:
        config, quantization = json.loads((folder / "config.json").read_bytes()), options.quantization
        self.saved_as: dict[str, object] = config.get("quantization_config") or {}
        self._quantization = quantization
        self._num_layers = (config.get("text_config") or config).get("num_hidden_layers", 0)
        is_cached = quantization or self.saved_as or options.streams_experts or options.may_round_floats
        settings = quantization, *reader_versions(folder)
        self._key = fingerprint([folder / "config.json", *files], *settings) if is_cached else None

    def quantizer(self, name: str, in_features: int) -> Quantizer | None:
        """Return what rounds the weight of the module `name`, if the config's `quantization` is set."""
        if self._quantization is None:
            return None
        return quantizer_for(self._quantization, name, in_features, self._num_layers)

    def stored(
        self, name: str, in_features: int, read: Callable[[], Matrix], quantized: bool = True
    ) -> StoredMatrix:
        quantize = self.quantizer(name, in_features) if quantized else None
        key = (self._key, name if quantized else f"{name} as saved") if self._key else None
        return StoredMatrix((lambda: quantize(dense(read()))) if quantize else read, key)


class CheckpointTensors(NamedTensors):
    """The tensors of a checkpoint. A quantised layer's several tensors count as its one `weight`."""

    def __init__(
        self, folder: Path, options: LoadOptions, renames: Renames | None = None, file: Path | None = None
    ) -> None:
        """Open the weights in `folder`, or instead one `file` that its config describes.

        Given `renames`, it holds only the text model, under the names that such a model has today.
        """
        super().__init__(file or folder)
        files, self._settings = [file] if file else weight_files(folder), (options, renames)
        self.matrices = MatrixSource(folder, files, options)
        self._quantized: dict[str, Callable[[Shape], Matrix]] = {}
        dtypes: set[torch.dtype] = set()
        for path in files:
            if path.suffix == ".bin":
                dtypes |= self._add_pickle(path)
            elif path.suffix == ".safetensors":
                dtypes |= self._add_safetensors(path)
        self.dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32  # holds them all without rounding

        if renames is not None:
            self._readers = {
                name: read for name, read in self._readers.items() if not NOT_FOR_TEXT.match(name)
            }
            self.rename([*_TO_TEXT_MODEL, *renames])
        if self.matrices.saved_as.get("quant_method") == "gguf" and not file:
            self._quantized = {name: partial(each.read, folder) for name, each in read_index(folder).items()}
        elif self.matrices.saved_as:
            self._gather_quantized_layers()

    def __contains__(self, name: str) -> bool:
        return name in self._readers or name in self._quantized

    def beside(self, source: Path) -> Self:
        """Open further weights of this model, from another folder or a safetensors file."""
        if source.is_dir():
            return type(self)(source, *self._settings)
        return type(self)(self.source, *self._settings, file=source)

    def keep_only(self, pattern: re.Pattern[str]) -> None:
        self._readers = {name: read for name, read in self._readers.items() if pattern.match(name)}
        self._quantized = {name: read for name, read in self._quantized.items() if pattern.match(name)}

    def rename(self, renames: Renames) -> None:
        for pattern, new in renames:
            self._readers = {re.sub(pattern, new, name): read for name, read in self._readers.items()}
            self._quantized = {re.sub(pattern, new, name): read for name, read in self._quantized.items()}

    def join_inputs(self, name: str, parts: Sequence[str], *shape: int) -> None:
        """Replace some matrices of one shape by one that reads all their inputs, and sums their outputs."""
        readers = [self.take_matrix(part, *shape) for part in parts]
        self._readers[name] = lambda: torch.cat([dense(read()) for read in readers], dim=1)

    def transpose_if(self, name: str, *shape: int) -> None:
        """Transpose a stack of matrices if it was saved in this shape and they are not square."""
        if (read := self._readers.get(name)) and shape[-1] != shape[-2] and read().shape == shape:
            self._readers[name] = lambda: read().mT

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

    def take_stack(
        self, name: str, count: int, outputs: int, inputs: int, transposed: bool
    ) -> Callable[[int], Matrix]:
        """Remove a stack of matrices, and return a function that reads one as `[outputs, inputs]`."""
        readers = {
            key: self._readers.pop(name + end)
            for end, key in _STACK_TENSORS.items()
            if name + end in self._readers
        }
        if readers.keys() <= {"weight"}:
            shape = (count, inputs, outputs) if transposed else (count, outputs, inputs)
            stack = self._read_floats(name, readers.get("weight") or self._pop(name), shape)  # only mapped
            return lambda index: stack[index].T if transposed else stack[index]

        def read_one(index: int, shape: Shape) -> Matrix:
            tensors = {key: read()[index] for key, read in readers.items()}
            return read_layer(
                tensors | {"weight": tensors["weight"].flatten(1)}, self.matrices.saved_as, shape
            )

        return lambda index: self._read_quantized(name, partial(read_one, index), (outputs, inputs))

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
        ordered = sorted(self._readers)
        marked = [
            name.removesuffix(mark) for name in ordered for mark in _QUANTIZED_MARKS if name.endswith(mark)
        ]
        for module in dict.fromkeys(marked):
            own = ordered[bisect_left(ordered, f"{module}.") : bisect_left(ordered, f"{module}/")]
            names = [name for name in own if name in self._readers and name != f"{module}.bias"]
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
