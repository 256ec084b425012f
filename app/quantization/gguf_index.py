"""The index of a converted GGUF model's quantised tensors, which stay in the GGUF files themselves."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from app.quantization.formats import Matrix, QuantizedTensor, dense, fuse
from app.quantization.gguf_blocks import DECODERS, READER_VERSIONS, read_blocks
from app.sources.model_config import GGUF_INDEX


class GgufRows(NamedTuple):
    """Where some rows of a quantised matrix are in a GGUF file."""

    file: str
    offset: int
    nbytes: int
    type: str
    rows: int

    def read(self, folder: Path) -> Matrix:
        data = np.fromfile(folder / self.file, np.uint8, self.nbytes, offset=self.offset)
        if len(data) < self.nbytes:
            raise ValueError("its file has been cut short")
        return read_blocks(data, self.type, self.rows)


class GgufTensor(NamedTuple):
    """A quantised matrix, as rows in the files and the orders that undo llama.cpp's reordering."""

    pieces: list[GgufRows]
    shape: list[int]
    row_order: list[int] | None = None
    column_order: list[int] | None = None

    @property
    def widened(self) -> str | None:
        """The types that it has in the file, if it cannot keep them."""
        types = sorted({piece.type for piece in self.pieces})
        return "+".join(types) if len(types) > 1 or types[0] not in DECODERS else None

    def read(self, folder: Path, shape: tuple[int, int]) -> Matrix:
        if tuple(self.shape) != shape:
            raise ValueError(f"its shape is {self.shape}, not {list(shape)}")
        pieces = [piece.read(folder) for piece in self.pieces]
        [matrix] = fuse([dense(piece).half() for piece in pieces] if self.widened else pieces)
        if self.row_order:
            matrix = matrix[torch.tensor(self.row_order)]
        if self.column_order and isinstance(matrix, QuantizedTensor):
            return replace(matrix, order=torch.tensor(self.column_order).argsort())
        return dense(matrix)[:, self.column_order] if self.column_order else matrix


def read_index(folder: Path) -> dict[str, GgufTensor]:
    entries = json.loads((folder / GGUF_INDEX).read_bytes()).items()
    return {
        name: GgufTensor(**each | {"pieces": list(starmap(GgufRows, each["pieces"]))})
        for name, each in entries
    }


def _tensors(folder: Path) -> Iterable[GgufTensor]:
    return read_index(folder).values() if (folder / GGUF_INDEX).is_file() else ()


def reader_versions(folder: Path) -> list[str]:
    """Return the `READER_VERSIONS` of a checkpoint's types, which its fingerprints must include."""
    types = {piece.type for tensor in _tensors(folder) for piece in tensor.pieces}
    return sorted(f"{name} {READER_VERSIONS[name]}" for name in types & READER_VERSIONS.keys())


def widening_notes(folder: Path) -> list[str]:
    """Return a note about any tensors that take more memory than they do in their file."""
    counts = Counter(tensor.widened for tensor in _tensors(folder) if tensor.widened)
    return [
        f"{count} {name} tensors are held in float16, as the kernels lack that type."
        for name, count in counts.items()
    ]
