"""One of the base's matrices as an adapter has it: perhaps resized, and with some rows of its own."""

from collections.abc import Iterator
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from app.kernels.interface import Kernels, Matrix
from app.models.interface import Projection
from app.models.lora_weights import OwnRows

_BLOCK = 2048  # rows at a time, as a float32 copy of a whole table could be gigabytes


class Weight:
    def __init__(self, kernels: Kernels, base: Projection, size: int) -> None:
        self.base, self.size = base, size
        self._kernels = kernels
        self._indices = torch.empty(0, dtype=torch.long)
        self._rows = torch.empty(0, base.inputs, dtype=torch.float32)

    def adopt(self, saved: Tensor) -> None:
        """Keep the rows that differ from the base's, once rounded as the kernels have rounded those."""
        differs = torch.ones(self.size, dtype=torch.bool)
        for block in _blocks(min(self.size, self.base.outputs)):
            rounded = self._read(self._kernels.matrix(saved[block]), 0, block.stop - block.start)
            differs[block] = (rounded != self._base_rows(block)).any(dim=1)
        self._indices, self._rows = differs.nonzero()[:, 0], saved[differs]

    def overwrite(self, indices: Tensor, rows: Tensor) -> None:
        kept = ~torch.isin(self._indices, indices)
        self._indices, order = torch.cat([self._indices[kept], indices]).sort()
        self._rows = torch.cat([self._rows[kept], rows])[order]

    @property
    def is_complete(self) -> bool:
        """Whether it has every row that the base lacks."""
        return int((self._indices >= self.base.outputs).sum()) >= self.size - self.base.outputs

    def has_the_rows_of(self, other: "Weight") -> bool:
        return torch.equal(self._indices, other._indices) and torch.equal(self._rows, other._rows)

    @cached_property
    def base_bias(self) -> Tensor:
        """Zero where the base has none."""
        bias = torch.zeros(0, dtype=torch.float32) if self.base.bias is None else self.base.bias
        return F.pad(bias, (0, self.size - len(bias)))

    def own_rows(self) -> OwnRows | None:
        """They come with the base's bias, as the rows whose place they take do."""
        if not len(self._indices):
            return None
        k, bias = self._kernels, None if self.base.bias is None else self.base_bias[self._indices]
        return OwnRows(self._indices.to(k.device), k.matrix(self._rows, bias, exact=True))

    def norms(self, left: Tensor, right: Tensor, dim: int) -> Tensor:
        """Of this weight plus `left @ right`, along `dim`."""
        squares = [
            (self._block(block) + left[block].float() @ right.float()).square().sum(dim)
            for block in _blocks(self.size)
        ]
        return (torch.cat(squares) if dim else torch.stack(squares).sum(0)).sqrt()

    def _block(self, block: slice) -> Tensor:
        rows = torch.empty(block.stop - block.start, self.base.inputs, dtype=torch.float32)
        if (shared := min(block.stop, self.base.outputs) - block.start) > 0:
            rows[:shared] = self._base_rows(slice(block.start, block.start + shared))
        inside = (block.start <= self._indices) & (self._indices < block.stop)
        rows[self._indices[inside] - block.start] = self._rows[inside].float()
        return rows

    def _base_rows(self, block: slice) -> Tensor:
        return self._read(self.base.matrix, self.base.column + block.start, self.base.column + block.stop)

    def _read(self, matrix: Matrix, first: int, end: int) -> Tensor:
        return self._kernels.to_torch(self._kernels.embed(matrix, range(first, end))).float().cpu()


def _blocks(rows: int) -> Iterator[slice]:
    return (slice(first, min(first + _BLOCK, rows)) for first in range(0, rows, _BLOCK))
