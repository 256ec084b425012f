"""The same requests to Roundhouse and to a peer, each alone on the machine."""

from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product

from benchmarks.contenders import Contender, Endpoint, Setup
from benchmarks.inputs import ENCODER, GRANITE_MOE, LARGE, LARGEST, SMALL, Words
from benchmarks.workloads import Embed, Figures, Generate
from tests.load import Client


@dataclass(frozen=True)
class Row:
    title: str
    setup: Setup
    workload: Generate | Embed


def _generation(size: str, model: str, gguf: str | None = None) -> list[Row]:
    setup = Setup(model, adapters=8, gguf=gguf)
    return [
        Row(f"{size}, 16 clients over 8 adapters", setup, Generate(16, 16, adapters=8)),
        Row(f"{size}, 16 clients, base model", setup, Generate(16, 16)),
        Row(f"{size}, 1 client, 1 adapter", setup, Generate(1, 2, adapters=1)),
    ]


ROWS = [
    *_generation("135M", SMALL),
    Row("135M int8, 1 client, 1 adapter", Setup(SMALL, 1, int8=True, slots=1), Generate(1, 2, adapters=1)),
    Row(
        "135M, context of 2,048, 4 clients over 4 adapters",
        Setup(SMALL, 4, slots=4, context=2304),
        Generate(4, 4, 4, 1984),
    ),
    *_generation("360M", LARGE),
    *_generation("1.7B Q4_K_M", LARGEST, "q4_k_m"),
    Row("1.7B Q4_K_M alone, 16 clients", Setup(LARGEST, gguf="q4_k_m"), Generate(16, 16)),
    Row(
        "1.7B Q4_K_M alone, a prompt of 2,048",
        Setup(LARGEST, gguf="q4_k_m", slots=1, context=2304),
        Generate(1, 1, 0, 2048),
    ),
    *_generation("1.7B Q8_0", LARGEST, "q8_0"),
    Row("Granite MoE, 16 clients", Setup(GRANITE_MOE, int8=True), Generate(16, 16)),
    Row("Granite MoE, 1 client", Setup(GRANITE_MOE, int8=True), Generate(1, 2)),
    Row("Embedding, 4 clients of 32 texts", Setup(ENCODER, slots=8), Embed(4, 8, 32)),
    Row("Embedding, 32 clients of 1 text", Setup(ENCODER, slots=8), Embed(32, 256, 1)),
    Row("Embedding in int8, 4 clients of 32 texts", Setup(ENCODER, int8=True, slots=8), Embed(4, 8, 32)),
]

Results = dict[str, list[Figures]]  # by contender, a set of figures for each repeat


async def compare(
    rows: list[Row], contenders: list[Contender], repeats: int
) -> AsyncIterator[tuple[Row, Results]]:
    """The servers alternate for every repeat, as a shared machine's speed drifts from minute to minute."""
    for setup in dict.fromkeys(row.setup for row in rows):
        with ExitStack() as stack:
            endpoints = {
                contender.name: stack.enter_context(contender.serve(setup)) for contender in contenders
            }
            for row in (row for row in rows if row.setup == setup):
                results: Results = {name: [] for name in endpoints}
                for repeat, name in product(range(repeats), endpoints):
                    words = Words(setup.model, seed=f"{row.title} {repeat}")
                    others = [other for other in endpoints.values() if other is not endpoints[name]]
                    results[name].append(await _measure_alone(row, endpoints[name], others, words))
                yield row, results


async def _measure_alone(row: Row, endpoint: Endpoint, others: list[Endpoint], words: Words) -> Figures:
    with ExitStack() as stack:
        for other in others:
            stack.enter_context(other.suspended())
        async with Client(endpoint.url) as client:
            await row.workload.warm_up(client, endpoint.select, words)
            return await row.workload(client, endpoint.select, words) | endpoint.memory()
