"""What steering costs, and as a program, what the demo direction does to the length of answers."""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import closing
from itertools import cycle, permutations
from pathlib import Path

import numpy as np

from app.cli.commands.train_steering import read_prompts
from app.config import GeneratorConfig
from app.engine.async_engine import AsyncEngine
from app.engine.loading import load_base_model
from app.engine.model_runner import ModelRunner
from app.engine.steering import direction_shape
from app.kernels.interface import Span
from app.messages import ChatPrompt, Delta, GenerateRequest, SamplingParams, Target
from app.models.interface import ModelInput
from app.sources import fetch
from app.sources.steering_files import Direction, write_direction
from benchmarks.inputs import LARGE, SMALL
from benchmarks.servers import CORES
from benchmarks.workloads import Figures
from tests.servers import ROOT

CLIENTS, TOKENS_IN, TURNS = 16, 128, 60
# The number of sequences, the first position, and each one's tokens.
STEPS = {
    "decode of 16": (CLIENTS, TOKENS_IN, 1),
    "decode of 1": (1, TOKENS_IN, 1),
    "prefill": (1, 0, TOKENS_IN),
}
SCALES = (0, -2, -1, -0.5, 0.5, 1, 2)
MAX_ANSWER_TOKENS = 512
BASE, GREEDY = Target("base"), SamplingParams(temperature=0)


def _config(source: str, **steering: object) -> GeneratorConfig:
    return GeneratorConfig.model_validate({"source": source, "steering": steering})


async def _lengths(engine: AsyncEngine, requests: list[GenerateRequest]) -> list[int]:
    """Run the requests at once, and count the tokens of each answer."""

    async def count(request: GenerateRequest) -> int:
        events = [event async for event in engine.generate(request)]
        return sum(len(event.token_ids) for event in events if isinstance(event, Delta))

    return await asyncio.gather(*map(count, requests))


def _load_with_every_site() -> ModelRunner:
    """Load the small model with a matrix at both sites, and a control vector."""
    vectors = np.random.default_rng(0).normal(0, 0.02, direction_shape(fetch(SMALL))).astype(np.float32)
    vectors[0] = 0  # a control vector has no first layer
    with tempfile.TemporaryDirectory() as folder:
        matrix, vector = Path(folder, "a.f32"), Path(folder, "a.gguf")
        write_direction(matrix, Direction(vectors, ("ffn",)), "llama")
        write_direction(vector, Direction(vectors, ("residual",)), "llama")
        both_sites = {"source": str(matrix), "sites": ["attention", "ffn"]}
        config = _config(SMALL, matrix=both_sites, vector=str(vector))
        return load_base_model(config, fetch(SMALL), CORES).runner


def _time_step(runner: ModelRunner, is_steered: bool, sequences: int, start: int, length: int) -> float:
    """Return the seconds of one forward pass, in which each sequence has scales of its own."""
    blocks = -(-(start + length) // runner.spec.block_size)
    spans = [
        Span(
            start,
            length,
            range(index * blocks, (index + 1) * blocks),
            steering=(1 / (1 + index), -1.0) if is_steered else (),
        )
        for index in range(sequences)
    ]
    tokens = list(range(100, 100 + sequences * length))
    began = time.perf_counter()
    runner.execute_model(ModelInput(tokens, spans, list(range(length - 1, len(tokens), length)))).result()
    seconds = time.perf_counter() - began
    runner.rest()  # or its threads would spin during the other model's turn
    return seconds


async def steering_cost(repeats: int) -> AsyncIterator[Figures]:
    """What steering at every site of every layer adds to a step. Whole runs are too noisy to show it."""
    plain, configured = load_base_model(_config(SMALL), fetch(SMALL), CORES).runner, _load_with_every_site()
    runs = [(plain, False), (configured, False), (configured, True)]
    _time_step(plain, False, CLIENTS, 0, TOKENS_IN + 1)  # fills the KV that the decode steps read
    _time_step(configured, False, CLIENTS, 0, TOKENS_IN + 1)
    for _ in range(repeats):
        figures = {}
        for name, shape in STEPS.items():
            seconds = np.zeros((TURNS, len(runs)))
            for turn, order in zip(range(TURNS), cycle(permutations(range(len(runs))))):
                for index in order:
                    seconds[turn, index] = _time_step(*runs[index], *shape)
            _, unused, used = np.median(seconds / seconds[:, :1], axis=0) - 1
            figures |= {f"{name}, steered": float(used), f"{name}, not steered": float(unused)}
        yield figures


async def print_answer_lengths() -> None:
    """Print a Markdown table of the greedy answers' lengths at each scale."""
    questions = read_prompts(ROOT / "demos/verbosity/held-out.txt")
    chats = [ChatPrompt([{"role": "user", "content": question}]) for question in questions]
    lengths = {}
    print("| Scale | Median tokens | Range | Shorter than at 0 | Longer than at 0 | Cut at the limit |")
    print("|---|---|---|---|---|---|")
    config = _config(LARGE, verbosity=str(ROOT / "demos/verbosity.gguf"))
    with closing(AsyncEngine("base", config, fetch(LARGE), CORES)) as engine:
        for scale in SCALES:
            steering = {"verbosity": float(scale)}
            requests = [
                GenerateRequest(BASE, chat, GREEDY, MAX_ANSWER_TOKENS, steering=steering) for chat in chats
            ]
            lengths[scale] = own = np.array(await _lengths(engine, requests))
            counts = [sum(each) for each in (own < lengths[0], own > lengths[0], own == MAX_ANSWER_TOKENS)]
            cells = [scale, f"{statistics.median(own):g}", f"{own.min()} to {own.max()}", *counts]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main(parser: argparse.ArgumentParser) -> None:
    parser.parse_args()
    asyncio.run(print_answer_lengths())
