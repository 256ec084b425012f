"""The generator's part of a run. Its contenders take turns, so the GPU holds one copy of the weights."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import parity
from benchmarks.gpu.driver import Driver
from benchmarks.gpu.oracle import Oracle
from benchmarks.gpu.results import Result, runs_on
from benchmarks.gpu.setting import Setting
from benchmarks.gpu.shapes import Shape
from benchmarks.gpu.steps import check_steps
from benchmarks.gpu.throughput import Race
from benchmarks.gpu.weights import Decoder


def examine(shape: Shape, fields: dict[str, Any], folder: Path, setting: Setting) -> Iterator[Result]:
    model = Decoder.save(folder, fields, setting)
    for name, (rank, targets) in parity.ADAPTERS.items():
        model.save_adapter(name, rank, targets)
    race = Race(model)

    with closing(Driver(model, setting.runtime)) as fast:
        wanted = "triton" if setting.on_gpu or setting.runtime == "triton" else "numba"
        yield runs_on("generator", fast.spec.runtime, wanted, fast.warnings)
        transcript = parity.Transcript.record(fast)
        if setting.on_gpu:
            yield from check_steps(fast, race.adapters[0])
        yield from race.ours(fast)
    setting.release()

    adapters = [*parity.ADAPTERS, *race.adapters * shape.has_targets]
    if shape.amplifies_rounding and setting.dtype != torch.float32:
        yield from transcript.against_float32(partial(Oracle, model, adapters))
        return
    with closing(Driver(model, "torch")) as reference:
        yield from transcript.against_driver(reference)
    setting.release()

    oracle = Oracle(model, adapters, setting.dtype)
    yield from transcript.against_oracle(oracle)
    if shape.has_targets:
        yield from race.peft(oracle)
