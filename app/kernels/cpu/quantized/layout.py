"""The layout of a quantised weight in memory, which is the same for every kind of arithmetic.

A panel holds two vectors' worth of outputs. It is a series of blocks, each its fields and then its groups.
A group is its fields, and then its codes, in units of 16 inputs. A field has a value for each output.

A unit is eight vectors of codes: for each four inputs, one for each half of the panel. A 32-bit lane holds
one output's four codes, which is what integer dot products take. Codes are split into planes of 8, 4, 2 or
1 bits, and a stored vector holds one plane of several vectors of codes. Codes of over eight bits lie two to a
lane, so their units have 8 inputs.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from app.quantization.formats import QuantizedTensor, WeightFormat

UNIT_VECTORS = 8
_CHUNK_PANELS = 16  # that are packed at a time, to stay in the CPU's cache


@dataclass(frozen=True)
class PackedLayout:
    """The sizes and offsets, in bytes, of one format's panels."""

    format: WeightFormat
    lanes: int

    @property
    def width(self) -> int:
        return 2 * self.lanes

    @property
    def planes(self) -> list[int]:
        """The bits of each plane, from the lowest."""
        return [bits for bits in (8, 4, 2, 1) if self.format.bits & bits]

    @property
    def code_bits(self) -> int:
        """The width of a code once it is put together."""
        return 8 if self.format.bits <= 8 else 16

    @property
    def lane_inputs(self) -> int:
        return 32 // self.code_bits

    @property
    def unit_inputs(self) -> int:
        return UNIT_VECTORS // 2 * self.lane_inputs

    @property
    def unit_bytes(self) -> int:
        return self.format.bits * self.unit_inputs * self.width // 8

    @property
    def groups_per_block(self) -> int:
        return self.format.block_inputs // self.format.group_size

    @property
    def group_fields_bytes(self) -> int:
        return self.fields_bytes(self.format.group_fields)

    @property
    def group_bytes(self) -> int:
        return self.group_fields_bytes + self.format.group_size // self.unit_inputs * self.unit_bytes

    @property
    def block_bytes(self) -> int:
        return self.fields_bytes(self.format.block_fields) + self.groups_per_block * self.group_bytes

    def fields_bytes(self, fields: dict[str, torch.dtype]) -> int:
        return self.width * sum(dtype.itemsize for dtype in fields.values())

    def pack(self, weight: QuantizedTensor) -> NDArray[np.uint8]:
        """Return `[panels, blocks, block_bytes]`. The last panel is padded with zeros."""
        blocks = weight.codes.shape[1] // self.format.block_inputs
        packed = torch.empty(-(-len(weight.codes) // self.width), blocks, self.block_bytes, dtype=torch.uint8)
        for index, chunk in enumerate(packed.split(_CHUNK_PANELS)):
            first = index * _CHUNK_PANELS * self.width
            rows = weight[first : first + len(chunk) * self.width]
            heads = [self._by_input(rows.fields[name]).view(torch.uint8) for name in self.format.block_fields]
            torch.cat([*heads, self._groups(rows).view(len(chunk), blocks, -1)], dim=2, out=chunk)
        return packed.numpy()

    def _groups(self, rows: QuantizedTensor) -> Tensor:
        """Return `[panels, groups, group_bytes]`."""
        fields = [self._by_input(rows.fields[name]).view(torch.uint8) for name in self.format.group_fields]
        return torch.cat([*fields, self._planes(rows.codes).view(*fields[0].shape[:2], -1)], dim=2)

    def _by_input(self, values: Tensor) -> Tensor:
        """Turn `[outputs, columns]` into `[panels, columns, width]`."""
        padded = F.pad(values, (0, 0, 0, -len(values) % self.width))
        return padded.reshape(-1, self.width, values.shape[1]).mT.contiguous()

    def _planes(self, codes: Tensor) -> Tensor:
        """Return `[panels, units, unit_bytes]`."""
        lanes = self._by_input(codes.contiguous().view(torch.int32))  # [panels, fours of inputs, outputs]
        vectors = lanes.view(codes.dtype).view(len(lanes), -1, UNIT_VECTORS, self.lane_inputs * self.lanes)
        planes = []
        for bits in self.planes:
            slots = (vectors & (2**bits - 1)).unflatten(2, (-1, self.code_bits // bits)).unbind(3)
            stored = slots[0]
            for index, slot in enumerate(slots[1:], 1):
                stored = stored | slot << (index * bits)
            planes.append(stored)
            vectors = vectors >> bits % self.code_bits
        return torch.cat(planes, dim=2).flatten(2).view(torch.uint8)
