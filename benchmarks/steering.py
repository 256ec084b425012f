"""What steering costs, and as a program, what the demo direction does to the length of answers."""

import asyncio
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from app.cli.commands.train_steering import read_prompts
from app.config import GeneratorConfig
from app.engine.async_engine import AsyncEngine
from app.engine.steering import direction_shape
from app.messages import ChatPrompt, Delta, GenerateRequest, SamplingParams, Target
from app.sources import fetch
from app.sources.steering_files import Direction, write_direction
from benchmarks.inputs import LARGE, SMALL, Words
from benchmarks.servers import CORES
from benchmarks.workloads import TOKENS_OUT, Figures
from tests.servers import ROOT

CLIENTS = 16
SCALES = (0, -2, -1, -0.5, 0.5, 1, 2)
MAX_ANSWER_TOKENS = 512
BASE, GREEDY = Target("base"), SamplingParams(temperature=0)


def _start(source: str, **steering: object) -> closing[AsyncEngine]:
    config = GeneratorConfig.model_validate({"source": source, "steering": steering})
    return closing(AsyncEngine("base", config, fetch(source), CORES))


async def _lengths(engine: AsyncEngine, requests: list[GenerateRequest]) -> list[int]:
    """Run the requests at once, and count the tokens of each answer."""

    async def count(request: GenerateRequest) -> int:
        events = [event async for event in engine.generate(request)]
        return sum(len(event.token_ids) for event in events if isinstance(event, Delta))

    return await asyncio.gather(*map(count, requests))


async def steering_cost(repeats: int) -> AsyncIterator[Figures]:
    """What steering at every site of every layer costs, as a share of the bare engine's throughput"""
    words, vectors = Words(SMALL, 0), np.random.default_rng(0).normal(0, 0.02, direction_shape(fetch(SMALL)))
    vectors[0] = 0  # a control vector has no first layer

    async def throughput(engine: AsyncEngine, is_steered: bool) -> float:
        scales = [
            {"matrix": 1 / (1 + index), "vector": -1.0} if is_steered else None for index in range(CLIENTS)
        ]
        requests = [
            GenerateRequest(BASE, words.tokens(128), GREEDY, TOKENS_OUT, ignore_eos=True, steering=own)
            for own in scales
        ]
        began = time.perf_counter()
        return sum(await _lengths(engine, requests)) / (time.perf_counter() - began)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name, site in ("a.f32", "ffn"), ("a.gguf", "residual"):
            write_direction(folder / name, Direction(vectors.astype(np.float32), (site,)), "llama")
        matrix = {"source": str(folder / "a.f32"), "sites": ["attention", "ffn"]}
        plain = stack.enter_context(_start(SMALL))
        configured = stack.enter_context(_start(SMALL, matrix=matrix, vector=str(folder / "a.gguf")))
        runs = [("without", plain, False), ("unused", configured, False), ("used", configured, True)]
        for _, engine, is_steered in runs[::2]:
            await throughput(engine, is_steered)  # a warm-up
        for repeat in range(repeats):
            order = runs[repeat % 3 :] + runs[: repeat % 3]
            rates = {name: await throughput(engine, is_steered) for name, engine, is_steered in order}
            yield {
                "cost if all use it": 1 - rates["used"] / rates["without"],
                "cost if none does": 1 - rates["unused"] / rates["without"],
                "without, tokens/s": rates["without"],
            }


async def print_answer_lengths() -> None:
    """Print a Markdown table of the greedy answers' lengths at each scale."""
    questions = read_prompts(ROOT / "demos/verbosity/held-out.txt")
    chats = [ChatPrompt([{"role": "user", "content": question}]) for question in questions]
    lengths = {}
    print("| Scale | Median tokens | Range | Shorter than at 0 | Longer than at 0 | Cut at the limit |")
    print("|---|---|---|---|---|---|")
    with _start(LARGE, verbosity=str(ROOT / "demos/verbosity.gguf")) as engine:
        for scale in SCALES:
            steering = {"verbosity": float(scale)}
            requests = [
                GenerateRequest(BASE, chat, GREEDY, MAX_ANSWER_TOKENS, steering=steering) for chat in chats
            ]
            lengths[scale] = own = np.array(await _lengths(engine, requests))
            counts = [sum(each) for each in (own < lengths[0], own > lengths[0], own == MAX_ANSWER_TOKENS)]
            cells = [scale, f"{statistics.median(own):g}", f"{own.min()} to {own.max()}", *counts]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    asyncio.run(print_answer_lengths())
