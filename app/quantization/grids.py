"""The grids of llama.cpp's IQ1, IQ2 and IQ3 types, which quantise four or eight weights at a time."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from gguf import quants
from torch import Tensor

SIGN_BIT = 3  # of a code
# What a type's levels are divided by, so that a group's scale is an odd multiple of its block's.
_DIVISORS = {"IQ2_XXS": 8, "IQ2_XS": 8, "IQ2_S": 8, "IQ3_XXS": 4, "IQ3_S": 1}
MAX_GRID_SCALE = 31


@dataclass(frozen=True)
class Grid:
    """The runs of 4-bit codes that a format allows. A run is stored as its index, and any signs."""

    entries: Tensor  # [indices, codes] of uint8, without signs
    codebook: tuple[float, ...]
    is_signed: bool  # whether each weight has a sign of its own

    @property
    def run(self) -> int:
        return self.entries.shape[1]

    @property
    def index_bits(self) -> int:
        return (len(self.entries) - 1).bit_length()

    def codes(self, indices: Tensor, signs: Tensor | None) -> Tensor:
        """Return the codes of `[rows, runs]` of indices, given a byte of signs for each eight weights."""
        codes = _look_up(self.entries, indices)
        if signs is not None:
            bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
            codes |= _look_up(torch.from_numpy(bits << SIGN_BIT), signs)
        return codes


@cache
def grid_named(name: str) -> Grid:
    """Return the grid of a GGUF type, from the gguf package's tables."""
    source: Any = getattr(quants, name)
    source.init_grid()
    entries = torch.from_numpy(np.searchsorted(source.grid_map, source.grid[0, 0]).astype(np.uint8))
    if name in _DIVISORS:
        levels = [level / _DIVISORS[name] for level in source.grid_map]
        return Grid(entries, (*_half_codebook(levels), *_half_codebook([-each for each in levels])), True)
    # IQ1 moves a whole run up or down by `delta`, which becomes the top bit of its index.
    up, down = ([level + sign * float(source.delta) for level in source.grid_map] for sign in (1, -1))
    both = torch.cat([entries, entries | 1 << SIGN_BIT])
    return Grid(both, (*_half_codebook(up), *_half_codebook(down)), False)


def _half_codebook(levels: list[float]) -> list[float]:
    return levels + [0.0] * (2**SIGN_BIT - len(levels))


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    """Return each row's entries end to end. They are copied as whole words, which is much faster."""
    words = table.view(torch.int64 if table.shape[1] == 8 else torch.int32).flatten()
    return words.index_select(0, indices.flatten().int()).view(torch.uint8).view(len(indices), -1)
