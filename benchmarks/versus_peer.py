"""The same requests to Roundhouse and to its peers, each alone on the machine."""

import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import product

from benchmarks.contenders import Contender, Endpoint, Roundhouse, Setup
from benchmarks.image_workloads import BANNER, PHOTO, Interrupt, Look
from benchmarks.inputs import ENCODER, GRANITE_MOE, LARGE, LARGEST, SMALL, VISION, Words
from benchmarks.workloads import Converse, Embed, Figures, Generate
from tests.load import Client, RequestFailed


@dataclass(frozen=True)
class Row:
    title: str
    setup: Setup
    workload: Generate | Converse | Look | Interrupt | Embed


def _row(title: str, model: str, gguf: str | None, workload: Generate, own_format: str | None = None) -> Row:
    """Return a row whose servers have one slot for each sequence, which is what suits the peers best."""
    slots, context = (
        workload.clients * workload.fields.get("n", 1),
        -(-(workload.tokens_in + 65) // 256) * 256,
    )
    setup = Setup(model, workload.adapters, False, gguf, slots, context, bool(workload.fields))
    return Row(title, replace(setup, own_format=own_format), workload)


_SAMPLING = {
    "temperature": 0.8,
    "top_p": 0.95,
    "top_k": 0,
    "min_p": 0,
    "presence_penalty": 0.5,
    "logprobs": 5,
}
_STRINGS = {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 64}
_SEEING = Setup(VISION, slots=8, context=1024, needs_api=True)
_SCHEMA = {"json_schema": _STRINGS, "ignore_eos": False}  # it is too long to end early
_CHAT = Setup(GRANITE_MOE, gguf="q8_0", slots=1, context=8192, needs_api=True)
ROWS = [
    _row("Headline: 1.7B Q4_K_M, 16 clients", LARGEST, "q4_k_m", Generate(16, 16)),
    _row("Headline: 1.7B Q4_K_M, 16 clients over 8 adapters", LARGEST, "q4_k_m", Generate(16, 16, 8)),
    _row("Headline: 1.7B Q4_K_M, 1 client", LARGEST, "q4_k_m", Generate(1, 2)),
    _row("Headline: 1.7B Q4_K_M, a prompt of 2,048", LARGEST, "q4_k_m", Generate(1, 1, 0, 2048)),
    _row("Headline: Granite MoE Q8_0, 16 clients", GRANITE_MOE, "q8_0", Generate(16, 16)),
    _row("Headline: Granite MoE Q8_0, 1 client", GRANITE_MOE, "q8_0", Generate(1, 2)),
    _row("Headline: 360M in 16 bits, 16 clients", LARGE, None, Generate(16, 16)),
    _row("Headline: 360M in 16 bits, 1 client", LARGE, None, Generate(1, 2)),
    *(
        _row(
            f"Wide: {shape}'s shape in {kind.upper()}, {clients} at once",
            shape,
            kind,
            Generate(clients, clients),
        )
        for shape, kind in (("Qwen3-4B", "q4_k_m"), ("Qwen3.5-0.8B", "iq4_xs"), ("Gemma-3-1B", "q8_0"))
        for clients in (1, 8)
    ),
    *(
        _row(
            f"Wide: Qwen3-4B's shape in {own.upper()} against Q4_K_M, {clients} at once",
            "Qwen3-4B",
            "q4_k_m",
            Generate(clients, clients),
            own,
        )
        for own in ("awq", "nf4")
        for clients in (1, 8)
    ),
    _row("Wide: Granite MoE IQ2_XXS, 1 client", GRANITE_MOE, "iq2_xxs", Generate(1, 2)),
    _row("Wide: Granite MoE IQ2_XXS, 8 clients", GRANITE_MOE, "iq2_xxs", Generate(8, 8)),
    _row("Wide: 135M, a prompt of 8,000", SMALL, None, Generate(1, 1, 0, 8000)),
    _row("Wide: 135M, 16 clients that sample", SMALL, None, Generate(16, 16, 0, 16, _SAMPLING)),
    _row("Wide: 135M, 16 with a schema", SMALL, None, Generate(16, 16, 0, 16, _SCHEMA)),
    _row("Wide: 135M, 8 choices", SMALL, None, Generate(1, 2, fields={"n": 8, "temperature": 1})),
    Row("Wide: Granite MoE Q8_0, a chat of ten turns", _CHAT, Converse(10)),
    Row("Wide: Granite MoE Q8_0, three turns with 40 tools", _CHAT, Converse(3, tools=40)),
    Row("Images: 1 client", _SEEING, Look(1, PHOTO)),
    Row("Images: 8 clients", _SEEING, Look(8, BANNER)),
    Row("Images: beside a stream", _SEEING, Interrupt()),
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
            able = [contender for contender in contenders if contender.can_serve(setup)]
            endpoints = {contender.name: stack.enter_context(contender.serve(setup)) for contender in able}
            for row in (row for row in rows if row.setup == setup):
                results: Results = {name: [] for name in endpoints}
                for repeat, name in product(range(repeats), endpoints):
                    words = Words(setup.source, seed=f"{row.title} {repeat}")
                    others = [other for other in endpoints.values() if other is not endpoints[name]]
                    try:
                        results[name].append(await _measure_alone(row, endpoints[name], others, words))
                    except RequestFailed as failure:
                        if name == Roundhouse.name:
                            raise
                        print(f"{name} failed on '{row.title}': {failure}", file=sys.stderr)
                yield row, {name: figures for name, figures in results.items() if figures}


async def _measure_alone(row: Row, endpoint: Endpoint, others: list[Endpoint], words: Words) -> Figures:
    with ExitStack() as stack:
        for other in others:
            stack.enter_context(other.suspended())
        async with Client(endpoint.url, keep_alive=False) as client:  # ik_llama.cpp drops idle connections
            await row.workload.warm_up(client, endpoint.select, words)
            return await row.workload(client, endpoint.select, words) | endpoint.memory()
