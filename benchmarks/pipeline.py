"""The weights that each pipeline stage holds, and how far the logits are from the whole model's."""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np

from app.config import GeneratorConfig
from app.engine.loading import load_base_model
from app.engine.model_runner import ModelRunner
from app.engine.pipeline.runner import PipelineModelRunner
from app.kernels.interface import Span
from app.messages import AdapterFiles
from app.models.interface import Logits, ModelInput
from app.sources import fetch
from app.sources.adapter_files import adapter_digest
from benchmarks.inputs import SMALL, Words, random_adapters

CHUNKS = [(0, 40), (40, 63), (63, 64)]  # two of prefill, and a step of decoding


def main(parser: argparse.ArgumentParser) -> None:
    parser.parse_args()
    text, [adapter] = Words(SMALL, 0).tokens(CHUNKS[-1][1]), random_adapters(SMALL, 1).values()
    with closing(_load(stages=0)) as whole:
        expected = _logits(whole, text, adapter)
    total = 0
    for stages in (1, 2, 3):
        with closing(_load(stages)) as split:
            assert isinstance(split, PipelineModelRunner)
            difference = np.abs(_logits(split, text, adapter) - expected).max()
            held = {layers: stage.weight_bytes for layers, stage in split.stages.items()}
        total = total or sum(held.values())
        print(f"pipeline_stages: {stages}. Largest logit difference from the whole model: {difference:g}")
        for layers, size in held.items():
            print(f"  layers {layers}: {size / 2**20:.0f} MiB, {size / total:.0%} of the model")


def _load(stages: int) -> ModelRunner:
    config = GeneratorConfig.model_validate(
        {"source": SMALL, "device": "cpu", "pipeline_stages": stages or []}
    )
    return load_base_model(config, fetch(SMALL), threads=1).runner


def _logits(runner: ModelRunner, text: list[int], adapter: Path) -> Logits:
    """Return the logits after every token, for the base and the adapter in one batch."""
    files = AdapterFiles("base", str(adapter), None, adapter_digest(adapter))
    loras, blocks = (
        [None, runner.load_adapter(adapter, files).lora],
        -(-len(text) // runner.spec.block_size),
    )
    steps = []
    for start, end in CHUNKS:
        spans = [Span(start, end - start, range(i * blocks, (i + 1) * blocks), loras[i]) for i in (0, 1)]
        steps.append(
            runner.execute_model(ModelInput(text[start:end] * 2, spans, list(range(2 * (end - start)))))
        )
    return np.concatenate([step.result() for step in steps])
