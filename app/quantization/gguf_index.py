"""The index of a converted GGUF model's quantised tensors, which stay in the GGUF files themselves."""

import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from app.quantization.formats import Matrix
from app.quantization.gguf_blocks import DECODERS, read_blocks
from app.sources.gguf_file import INDEX, unpermuted_rows


class GgufTensor(NamedTuple):
    """Where a quantised matrix is in a GGUF file."""

    file: str
    offset: int
    nbytes: int
    type: str
    shape: list[int]
    interleaved_heads: int  # if llama.cpp has reordered the rows of that many heads for its RoPE

    def read(self, folder: Path, shape: tuple[int, int]) -> Matrix:
        if tuple(self.shape) != shape:
            raise ValueError(f"its shape is {self.shape}, not {list(shape)}")
        data = np.fromfile(folder / self.file, np.uint8, self.nbytes, offset=self.offset)
        if len(data) < self.nbytes:
            raise ValueError("its file has been cut short")
        matrix = read_blocks(data, self.type, shape[0])
        return (
            matrix[torch.from_numpy(unpermuted_rows(shape[0], heads))]
            if (heads := self.interleaved_heads)
            else matrix
        )


def read_index(folder: Path) -> dict[str, GgufTensor]:
    return {name: GgufTensor(**fields) for name, fields in json.loads((folder / INDEX).read_bytes()).items()}


def widening_notes(folder: Path) -> list[str]:
    """Return a note about any tensors that take more memory than they do in their file."""
    tensors = read_index(folder).values() if (folder / INDEX).is_file() else ()
    counts = Counter(tensor.type for tensor in tensors if tensor.type not in DECODERS)
    return [
        f"{count} {name} tensors are held in float16, as the kernels lack that type."
        for name, count in counts.items()
    ]
