"""Holds a weight matrix as the rows in which an adapter differs from the base model."""

from collections.abc import Iterator
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from app.kernels.interface import Kernels, PackedWeight
from app.models.interface import Projection
from app.models.lora_weights import ReplacedRows

_CHUNK_ROWS = 2048  # a float32 copy of a whole embedding could take gigabytes


class AdaptedWeight:
    """A base weight as an adapter has it before LoRA: resized to `size` rows, and with some replaced."""

    def __init__(self, kernels: Kernels, base: Projection, size: int) -> None:
        self.base, self.size = base, size
        self._kernels = kernels
        self._indices = torch.empty(0, dtype=torch.long)
        self._rows = torch.empty(0, base.in_features, dtype=torch.float32)

    def load_saved(self, saved: Tensor) -> None:
        """Keep those rows of a fully saved weight that differ from the base's after the same rounding."""
        differs = torch.ones(self.size, dtype=torch.bool)
        for chunk in _chunks(min(self.size, self.base.out_features)):
            rows = self.base.quantizer(saved[chunk]) if self.base.quantizer else saved[chunk]
            rounded = self._read(self._kernels.pack_weight(rows), 0, chunk.stop - chunk.start)
            differs[chunk] = (rounded != self._base_rows(chunk)).any(dim=1)
        self._indices, self._rows = differs.nonzero()[:, 0], saved[differs]

    def overwrite(self, indices: Tensor, rows: Tensor) -> None:
        """Replace the rows at `indices`."""
        kept = ~torch.isin(self._indices, indices)
        self._indices, order = torch.cat([self._indices[kept], indices]).sort()
        self._rows = torch.cat([self._rows[kept], rows])[order]

    @property
    def is_complete(self) -> bool:
        """Whether the adapter has every row that the base model lacks."""
        return int((self._indices >= self.base.out_features).sum()) >= self.size - self.base.out_features

    def has_same_rows(self, other: "AdaptedWeight") -> bool:
        return torch.equal(self._indices, other._indices) and torch.equal(self._rows, other._rows)

    @cached_property
    def base_bias(self) -> Tensor:
        """The base model's bias, with zeros where it has none."""
        bias = torch.zeros(0, dtype=torch.float32) if self.base.bias is None else self.base.bias
        return F.pad(bias, (0, self.size - len(bias)))

    def replaced_rows(self) -> ReplacedRows | None:
        """Pack the replaced rows, if any. They carry the base's bias, like the rows that they replace."""
        if not len(self._indices):
            return None
        k, bias = self._kernels, None if self.base.bias is None else self.base_bias[self._indices]
        return ReplacedRows(self._indices.to(k.device), k.pack_weight(self._rows, bias))

    def dense(self) -> Tensor:
        """Return the whole weight, in float32."""
        return self._adapted_rows(slice(0, self.size))

    def norms(self, left: Tensor, right: Tensor, dim: int) -> Tensor:
        """Return the norms of `self + left @ right` along `dim`."""
        squares = [
            (self._adapted_rows(chunk) + left[chunk].float() @ right.float()).square().sum(dim)
            for chunk in _chunks(self.size)
        ]
        return (torch.cat(squares) if dim else torch.stack(squares).sum(0)).sqrt()

    def _adapted_rows(self, chunk: slice) -> Tensor:
        rows = torch.empty(chunk.stop - chunk.start, self.base.in_features, dtype=torch.float32)
        if (shared := min(chunk.stop, self.base.out_features) - chunk.start) > 0:
            rows[:shared] = self._base_rows(slice(chunk.start, chunk.start + shared))
        inside = (chunk.start <= self._indices) & (self._indices < chunk.stop)
        rows[self._indices[inside] - chunk.start] = self._rows[inside].float()
        return rows

    def _base_rows(self, chunk: slice) -> Tensor:
        return self._read(
            self.base.weight, self.base.output_offset + chunk.start, self.base.output_offset + chunk.stop
        )

    def _read(self, weight: PackedWeight, start: int, end: int) -> Tensor:
        return self._kernels.to_torch(self._kernels.embed(weight, range(start, end))).float().cpu()


def _chunks(rows: int) -> Iterator[slice]:
    return (slice(start, min(start + _CHUNK_ROWS, rows)) for start in range(0, rows, _CHUNK_ROWS))
