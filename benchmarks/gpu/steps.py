"""What a decode step asks of CUDA: one graph to replay, one wait, and no capture."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from unittest import mock

import torch

from app.messages import SamplingParams
from benchmarks.gpu.driver import GREEDY, Driver, Request
from benchmarks.gpu.results import Check

SAMPLED = SamplingParams(temperature=0.8, top_k=50, top_p=0.9, seed=0)


def check_steps(driver: Driver, adapter: str) -> Iterator[Check]:
    """On a batch that mixes greedy and sampled rows. The `adapter` is not yet loaded."""

    def batch() -> list[Request]:
        ways = [(name, sampling) for name in (None, adapter) for sampling in (GREEDY, SAMPLED)]
        return [Request(driver.model.prompt(20), 24, *way) for way in ways]

    with (
        _spy(torch.cuda.CUDAGraph, "capture_begin") as captures,
        _spy(torch.cuda.CUDAGraph, "replay") as replays,
    ):
        driver.load(adapter)
        replayed = driver.run(batch(), meter=lambda: replays.call_count)[0].per_step
    yield Check.equal("generator: graphs captured for a new adapter", captures.call_count, 0)
    yield Check("generator: graphs replayed in a decode step", replayed, ">= 1", replayed >= 1)

    # torch's debug mode does not report a wait for an event.
    with _synchronisations() as reports, _spy(torch.cuda.Event, "synchronize") as events:
        waits = driver.run(batch(), meter=lambda: len(reports) + events.call_count)[0].per_step
    yield Check.equal("generator: synchronisations in a decode step", waits, 1)
    driver.evict(adapter)


def _spy(owner: type, method: str) -> AbstractContextManager[mock.Mock]:
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


@contextmanager
def _synchronisations() -> Iterator[list[warnings.WarningMessage]]:
    """A list that grows whenever any thread waits for the device."""
    with warnings.catch_warnings(record=True) as reports:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*called a synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield reports
        finally:
            torch.cuda.set_sync_debug_mode("default")
