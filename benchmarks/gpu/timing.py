"""Timing work whose device may still be busy when the call returns."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch

from benchmarks.gpu.setting import Setting

Inputs = TypeVar("Inputs")

PATIENCE_S = 8  # no further run begins after so long, or PEFT alone would take many minutes
COPIES = 10  # in one run, so that the cost of waiting for the device is lost in them


def timed(run: Callable[[Inputs], object], draw: Callable[[], Inputs], setting: Setting) -> list[float]:
    """The seconds of each of several runs, on inputs that are drawn afresh and off the clock."""
    seconds: list[float] = []
    while len(seconds) < setting.work.repeats and sum(seconds) < PATIENCE_S:
        inputs = draw()
        _wait(setting)
        began = time.perf_counter()
        run(inputs)
        _wait(setting)
        seconds.append(time.perf_counter() - began)
    return seconds


def rates(
    count: float, run: Callable[[Inputs], object], draw: Callable[[], Inputs], setting: Setting
) -> list[float]:
    """Things in a second, where a run does `count` of them, after one run to warm up."""
    run(draw())
    return [count / seconds for seconds in timed(run, draw, setting)]


def bandwidth(setting: Setting) -> list[float]:
    """Bytes that are read or written in a second, by a large copy within the device's memory."""
    source = torch.rand(setting.work.copied_bytes // 4, device=setting.device)
    target = torch.empty_like(source)

    def copy(tensor: torch.Tensor) -> None:
        for _ in range(COPIES):
            target.copy_(tensor)

    return rates(2 * COPIES * source.nbytes, copy, lambda: source, setting)


def _wait(setting: Setting) -> None:
    if setting.on_gpu:
        torch.cuda.synchronize()
