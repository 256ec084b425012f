"""The one description that every kind of quantised weight is translated into.

A weight is `scale * (level - zero) + offset`. Its level is its code, an entry of a codebook, or the code read
as a small float. A group of consecutive inputs of one output shares a scale and an offset.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from app.quantization.grids import MAX_GRID_SCALE, grid_named

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
GROUP_SIZES = (128, 64, 32, 16)
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)  # FP4's levels


class WeightFormat(NamedTuple):
    """The numeric format of a quantised matrix. The kernels choose its layout in memory."""

    bits: int  # of a code
    group_size: int  # one of GROUP_SIZES
    zero: int = 0
    scale_dtype: str = "float16"
    # A group's offset is either stored like its scale, or is `-zero_point * scale`.
    shift: Literal["offsets", "zero_points"] | None = None
    # If this is set, a group's scale and offset are int8 multiples of floats that so many inputs share.
    block_size: int = 0
    codebook: tuple[float, ...] = ()  # the levels of 4-bit codes
    float_dtype: Literal["float8_e4m3fn"] | None = None  # if the codes are floats
    # Each group was multiplied by a Hadamard matrix before it was rounded, and the kernels do the same to its
    # inputs. That spreads an outlier over its group, which can then share one scale.
    rotated: bool = False
    # The name of a `Grid`, if each run of codes is one of its entries. A tensor then also has the field
    # "indices", with each run's entry, and its groups' scales are odd and at most `MAX_GRID_SCALE`.
    grid: str = ""

    @classmethod
    def on_grid(cls, name: str, group_size: int) -> Self:
        return cls(4, group_size, block_size=256, codebook=grid_named(name).codebook, grid=name)

    @property
    def group_fields(self) -> dict[str, torch.dtype]:
        """The values that each group has, with their types."""
        dtype = torch.int8 if self.block_size else getattr(torch, self.scale_dtype)
        shift = {self.shift: dtype if self.shift == "offsets" else torch.int8} if self.shift else {}
        return {"scales": dtype, **{str(name): each for name, each in shift.items()}}

    @property
    def block_fields(self) -> dict[str, torch.dtype]:
        """The values that each block has, with their types."""
        names = self.group_fields if self.block_size else ()
        return {f"block_{name}": getattr(torch, self.scale_dtype) for name in names}

    @property
    def code_dtype(self) -> torch.dtype:
        return torch.uint8 if self.bits <= 8 else torch.int16

    @property
    def block_inputs(self) -> int:
        """The number of inputs that a row is padded to a multiple of."""
        return self.block_size or self.group_size


@dataclass(frozen=True)
class QuantizedTensor:
    """A quantised `[out_features, in_features]` matrix, with each code in an element of its own."""

    format: WeightFormat
    codes: Tensor  # [out_features, padded inputs] of uint8, or of int16 for over 8 bits
    fields: dict[str, Tensor]  # the format's group and block fields, each [out_features, groups or blocks]
    in_features: int
    order: Tensor | None = None  # the input that each column of codes belongs to, if they were reordered

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.in_features

    def __getitem__(self, rows: Tensor | slice) -> Self:
        fields = {name: values[rows] for name, values in self.fields.items()}
        return replace(self, codes=self.codes[rows], fields=fields)

    def dequantize(self) -> Tensor:
        """Return the weights in float32. This defines what the kernels compute."""
        form = self.format
        if form.float_dtype:
            levels = self.codes.view(getattr(torch, form.float_dtype)).float()
        elif form.codebook:
            levels = torch.tensor(form.codebook, device=self.codes.device)[self.codes.int()]
        else:
            levels = self.codes.float().sub_(form.zero)
        groups = levels.unflatten(1, (-1, form.group_size))
        if form.shift == "zero_points":
            groups -= self._group_values("zero_points")
        groups *= self._group_values("scales")
        if form.shift == "offsets":
            groups += self._group_values("offsets")
        weights = (rotate(levels, form.group_size) if form.rotated else levels)[:, : self.in_features]
        return weights if self.order is None else weights[:, self.order.argsort()]

    def _group_values(self, name: str) -> Tensor:
        values = self.fields[name].float()
        if (of_blocks := self.fields.get(f"block_{name}")) is not None:
            values = values * of_blocks.float().repeat_interleave(values.shape[1] // of_blocks.shape[1], 1)
        return values[..., None]

    @classmethod
    def random(cls, form: WeightFormat, out_features: int, in_features: int) -> Self:
        """Return a seeded matrix of arbitrary codes and scales, for checking kernels."""
        generator, blocks = torch.Generator().manual_seed(0), -(-in_features // form.block_inputs)
        shape = out_features, blocks * form.block_inputs
        if form.float_dtype:
            floats = torch.randn(shape, generator=generator).to(getattr(torch, form.float_dtype))
            codes = floats.view(torch.uint8)
        else:
            codes = torch.randint(2**form.bits, shape, generator=generator, dtype=form.code_dtype)

        def values(dtype: torch.dtype, count: int) -> Tensor:
            uniform = torch.rand(out_features, count, generator=generator) * 2 - 1
            return (uniform * (2**-form.bits if dtype.is_floating_point else 8)).to(dtype)

        fields = {name: values(each, shape[1] // form.group_size) for name, each in form.group_fields.items()}
        fields |= {name: values(each, blocks) for name, each in form.block_fields.items()}
        if form.grid:
            grid = grid_named(form.grid)

            def integers(end: int, inputs: int) -> Tensor:
                return torch.randint(end, (out_features, shape[1] // inputs), generator=generator)

            fields["indices"] = integers(len(grid.entries), grid.run).short()
            fields["scales"] = integers(MAX_GRID_SCALE, form.group_size).to(torch.int8) | 1
            codes = grid.codes(fields["indices"], integers(256, 8) if grid.is_signed else None)
        return cls(form, codes, fields, in_features)


Matrix: TypeAlias = Tensor | QuantizedTensor


class StoredMatrix(NamedTuple):
    """A matrix of a checkpoint, which is read only if it is not in the cache of packed weights."""

    read: Callable[[], Matrix]
    cache_key: tuple[str, str] | None = None  # the model's fingerprint and the matrix's name


def rotate(rows: Tensor, group_size: int) -> Tensor:
    """Multiply each group of each row by Sylvester's Hadamard matrix. Its square is `group_size`."""
    matrix, step = rows.new_ones(1, 1), rows.new_tensor([[1, 1], [1, -1]])
    while len(matrix) < group_size:
        matrix = torch.kron(step, matrix)
    return (rows.reshape(-1, group_size) @ matrix).view(rows.shape)


def dense(matrix: Matrix) -> Tensor:
    return matrix.dequantize() if isinstance(matrix, QuantizedTensor) else matrix


def fuse(matrices: Sequence[Matrix]) -> list[Matrix]:
    """Stack the outputs of matrices, into one for each run of them that has the same format."""
    runs: list[list[Matrix]] = []
    for matrix in matrices:
        if runs and _are_alike(runs[-1][0], matrix):
            runs[-1].append(matrix)
        else:
            runs.append([matrix])
    return [_concatenate(run) if len(run) > 1 else run[0] for run in runs]


def _are_alike(a: Matrix, b: Matrix) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor)
    if a.order is None or b.order is None:
        return a.format == b.format and a.order is b.order
    return a.format == b.format and torch.equal(a.order, b.order)


def _concatenate(run: list[Matrix]) -> Matrix:
    if isinstance(first := run[0], Tensor):
        return torch.cat(list(map(dense, run)))
    parts = [each for each in run if isinstance(each, QuantizedTensor)]
    fields = {name: torch.cat([part.fields[name] for part in parts]) for name in first.fields}
    return replace(first, codes=torch.cat([part.codes for part in parts]), fields=fields)


def split_bits(packed: Tensor, bits: int, dim: int = -1) -> Tensor:
    """Split each byte into fields of `bits`, lowest first, which lie along a new dimension at `dim`."""
    return torch.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], dim)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
