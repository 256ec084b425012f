"""Finds the scale and offset that round a group of weights with the least squared error.

Plain rounding spans a group's range. Here several nearby grids each assign the codes, and then get the scale
and offset that fit those codes best. There is no fast math, so that every CPU finds the same weights.
"""

import numba
import numpy as np
from numpy.typing import NDArray

GROUP_SIZE = 32
_TILE = 64  # groups that are searched side by side, in the lanes of vectors
# How far each candidate grid reaches past the group's minimum and maximum, in steps.
_REACHES = np.array([(low, high) for low in range(-3, 2) for high in range(-3, 2)], np.float32) * 0.25


@numba.njit(nogil=True, error_model="numpy")
def fit_groups(groups: NDArray[np.float32], top: int) -> NDArray[np.float32]:
    """Return `[2, groups]`: each group's scale and offset, for codes from 0 to `top`."""
    best, limit, size = np.zeros((2, len(groups)), np.float32), np.float32(top), np.float32(GROUP_SIZE)
    x, work = np.zeros((GROUP_SIZE, _TILE), np.float32), np.zeros((9, _TILE), np.float32)
    mean, low, step, start, inverse = work[0], work[1], work[2], work[3], work[4]
    sums, squares, products, best_gain = work[5], work[6], work[7], work[8]
    for first in range(0, len(groups), _TILE):
        count = min(_TILE, len(groups) - first)
        for j in range(count):
            group = groups[first + j]
            mean[j] = group.sum() / size
            for i in range(GROUP_SIZE):
                x[i, j] = group[i] - mean[j]
            low[j], step[j] = group.min() - mean[j], (group.max() - group.min()) / limit
            best[1, first + j], best_gain[j] = mean[j], 0
        for below, above in _REACHES:
            for j in range(_TILE):
                start[j] = low[j] - below * step[j]
                inverse[j] = limit / max(step[j] * (limit + below + above), np.float32(1e-30))
                sums[j] = squares[j] = products[j] = 0
            for i in range(GROUP_SIZE):
                for j in range(_TILE):
                    code = np.rint((x[i, j] - start[j]) * inverse[j])
                    code = limit if code > limit else np.float32(0) if code < 0 else code
                    sums[j] += code
                    squares[j] += code * code
                    products[j] += code * x[i, j]
            for j in range(count):  # a least-squares line, which removes `gain` from the squared error
                scale = products[j] / (squares[j] - sums[j] * sums[j] / size)
                gain = scale * products[j]
                if gain > best_gain[j]:
                    best_gain[j] = gain
                    best[0, first + j], best[1, first + j] = scale, mean[j] - scale * sums[j] / size
    return best
