"""Every part that a shape has, each with a folder of its own and apart from the others' failures."""

import random
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging

from app.config import BackendConfig
from app.encoders.models.files import describe_error
from app.kernels.devices import pick_dtype
from app.kernels.memory import limit_gpu_memory
from benchmarks.gpu import embedder, generator, images, kernels, router
from benchmarks.gpu.report import Report
from benchmarks.gpu.results import Check, Result
from benchmarks.gpu.setting import Setting
from benchmarks.gpu.shapes import SHAPES, Shape

Part = Callable[[dict[str, Any], Path, Setting], Iterator[Result]]


def run(
    shapes: list[str], device: str, dtype: str, runtime: str, seed: int, out: Path | None, table: Path | None
) -> bool:
    """Whether every check passed."""
    logging.disable_progress_bar()
    torch.manual_seed(seed)
    place = torch.device(device)
    limit_gpu_memory(1)  # as a replica with a whole GPU does
    arithmetic = pick_dtype(BackendConfig(source="random", dtype=dtype), place)
    setting = Setting(place, arithmetic, runtime, torch.get_num_threads(), random.Random(seed))
    report = Report(setting, seed, out, table)
    for name in shapes:
        report.begin(name)
        for label, part, fields in _parts(SHAPES[name], setting):
            is_float16 = fields is SHAPES[name].encoder and setting.on_gpu and dtype == "auto"  # the default
            own = replace(setting, dtype=torch.float16) if is_float16 else setting
            for result in _results(label, part, fields, own):
                report.add(result)
            setting.release()
    report.end()
    return not report.failures


def _parts(shape: Shape, setting: Setting) -> Iterator[tuple[str, Part, dict[str, Any]]]:
    if shape.decoder:
        if setting.fast_runtime == "triton":
            yield "kernels", kernels.examine, shape.decoder
            if shape.has_targets or not setting.on_gpu:
                yield "quantised products", kernels.time_products, shape.decoder
        yield "generator", partial(generator.examine, shape), shape.decoder
    if shape.multimodal:
        yield "images", images.examine, shape.multimodal
    if shape.encoder:
        yield "embedder", embedder.examine, shape.encoder
        yield "router", router.examine, shape.encoder


def _results(label: str, part: Part, fields: dict[str, Any], setting: Setting) -> Iterator[Result]:
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield from part(fields, Path(folder), setting)
    except Exception as error:
        traceback.print_exc()
        yield Check(f"{label}: runs to its end", describe_error(error), "no error", passed=False)
