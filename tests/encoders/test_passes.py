import contextvars
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

from app.encoders.passes import caller_left, in_passes


@pytest.mark.parametrize("seed", range(5))
def test_passes_keep_to_the_budget_and_results_to_their_rows(seed):
    lengths = np.random.default_rng(seed).integers(1, 80, size=100)
    rows = [[index] * length for index, length in enumerate(lengths)]
    passes = []

    def forward(batch):
        passes.append([len(row) for row in batch])
        return np.array([row[:1] for row in batch])

    assert in_passes(forward, rows, budget=64)[:, 0].tolist() == list(range(100))
    assert all(len(widths) == 1 or len(widths) * max(widths) <= 64 for widths in passes)
    assert [width for widths in passes for width in widths] == sorted(lengths)
    assert len(passes) < len(rows)


def test_no_pass_begins_after_the_caller_has_left():
    left, context, passes = threading.Event(), contextvars.Context(), []
    context.run(caller_left.set, left)

    def forward(rows):
        passes.append(rows)
        left.set()

    with pytest.raises(CancelledError):
        context.run(in_passes, forward, [[1] * 10] * 5, 10)
    assert len(passes) == 1
