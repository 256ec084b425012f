import contextvars
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

from app.encoders.micro_batches import cancel_event, group_by_length, run_micro_batches


def run(forward, rows, budget):
    return np.array(run_micro_batches(forward, rows, group_by_length(list(map(len, rows)), budget)))


@pytest.mark.parametrize("seed", range(5))
def test_micro_batches_keep_to_the_budget_and_results_to_their_rows(seed):
    lengths = np.random.default_rng(seed).integers(1, 80, size=100)
    rows = [[index] * length for index, length in enumerate(lengths)]
    passes = []

    def forward(batch):
        passes.append([len(row) for row in batch])
        return np.array([row[:1] for row in batch])

    assert run(forward, rows, budget=64)[:, 0].tolist() == list(range(100))
    assert all(len(sizes) == 1 or len(sizes) * max(sizes) <= 64 for sizes in passes)
    assert [size for sizes in passes for size in sizes] == sorted(lengths)
    assert len(passes) < len(rows)


def test_no_micro_batch_starts_after_a_cancellation():
    cancelled, context, passes = threading.Event(), contextvars.Context(), []
    context.run(cancel_event.set, cancelled)

    def forward(rows):
        passes.append(rows)
        cancelled.set()
        return np.array(rows)

    with pytest.raises(CancelledError):
        context.run(run, forward, [[1] * 10] * 5, 10)
    assert len(passes) == 1
