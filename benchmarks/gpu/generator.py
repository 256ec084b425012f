"""The generator's part of a run. Its contenders take turns, so the GPU holds one copy of the weights."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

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
    model = Decoder.save(folder, AutoModelForCausalLM, fields, setting)
    for name, (rank, targets) in parity.ADAPTERS.items():
        model.save_adapter(name, rank, targets)
    race = Race(model, shape)

    with closing(Driver(model)) as fast:
        yield runs_on("generator", fast.spec.runtime, setting.fast_runtime, fast.warnings)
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
    del oracle
    if not shape.amplifies_rounding:
        setting.release()
        yield from _in_four_bits(model, shape, race)


def _in_four_bits(model: Decoder, shape: Shape, race: Race) -> Iterator[Result]:
    model.replace_with_awq()
    with closing(Driver(model)) as fast:
        yield runs_on("generator in 4 bits", fast.spec.runtime, model.setting.fast_runtime, fast.warnings)
        yield from race.in_four_bits(fast)
        if shape.has_targets:  # the reference dequantises on the host, which takes long for a large model
            return
        transcript = parity.Transcript.record(fast)
    model.setting.release()
    with closing(Driver(model, "torch")) as reference:
        yield from transcript.against_driver(reference, "its 4 bits as floats")
