"""What a feature gains or costs: Roundhouse with it against Roundhouse without, in turns on one server."""

import asyncio
import itertools
import statistics
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from transformers import AutoTokenizer

from app.config import GeneratorConfig
from app.engine.async_engine import AsyncEngine
from app.messages import AdapterFiles, GenerateRequest, SamplingParams, Target
from app.sources import fetch
from app.sources.adapter_files import adapter_digest
from benchmarks.architectures import expert_adapters, expert_cache, granite_against_llama
from benchmarks.disk_cache import after_restart
from benchmarks.inputs import ENCODER, LARGE, SMALL, Words, random_adapters
from benchmarks.interfaces import each_way_in
from benchmarks.power import power_limit
from benchmarks.servers import CORES, application, generator, roundhouse
from benchmarks.steering import steering_cost
from benchmarks.streaming import many_streams, smoothness, under_overload
from benchmarks.workloads import TOKENS_OUT, Embed, Figures, Generate
from tests.load import Body, Client, closed_loop, completion
from tests.servers import replicas_among

Experiment = Callable[[int], AsyncIterator[Figures]]  # takes the number of repeats

PASSAGE = (
    "The depot opened in the spring, when the line reached the river. Twelve engines were kept there, each "
    "in its own stall around a turntable. At night the crews raked out the fires, washed the boilers and "
    "oiled every joint, and by morning the engines stood ready for the climb to the pass. The depot closed "
    "sixty years later, and the building is now a market hall."
)
COPYING = [f"{task}\n\n{PASSAGE}" for task in ("Repeat this text exactly:", "Copy out the following text:")]
INVENTING = ["Write a short story about a lighthouse keeper.", "Explain why the sky is blue."]


@asynccontextmanager
async def _serving(**models: dict[str, Any]) -> AsyncIterator[Client]:
    with roundhouse(application(models)) as server:
        async with Client(server.url) as client:
            yield client


def _select(adapter: int | None) -> Body:
    return {"model": "base" if adapter is None else f"lora{adapter}"}


async def many_adapters(repeats: int) -> AsyncIterator[Figures]:
    """16 clients over 200 adapters, as a share of the throughput over 8"""
    words, work, turn = Words(SMALL, 0), Generate(16, 16, adapters=8), itertools.count()
    async with _serving(base=generator(SMALL, random_adapters(SMALL, 200))) as client:
        for _ in range(repeats):
            few = (await work(client, _select, words))["tokens/s"]
            many = (await work(client, lambda _: _select(next(turn) * 37 % 200), words))["tokens/s"]
            yield {"share": many / few, "200 adapters, tokens/s": many, "8 adapters, tokens/s": few}


async def kinds_of_adapter(repeats: int) -> AsyncIterator[Figures]:
    """16 clients over 8 adapters of each kind, as a share of the base model's throughput"""
    words, work = Words(SMALL, 0), Generate(16, 16, adapters=8)
    kinds = {f"rank-{rank}": random_adapters(SMALL, 8, rank=rank) for rank in (8, 16, 64)}
    kinds["dora-16"] = random_adapters(SMALL, 8, dora=True)
    adapters = {f"{kind}-{name}": path for kind, paths in kinds.items() for name, path in paths.items()}
    async with _serving(base=generator(SMALL, adapters, speculation=False)) as client:

        async def rate(kind: str | None) -> float:
            figures = await work(client, lambda n: {"model": f"{kind}-lora{n}" if kind else "base"}, words)
            return figures["tokens/s"]

        for _ in range(repeats):
            base = await rate(None)
            yield {"base, tokens/s": base} | {kind: await rate(kind) / base for kind in kinds}


async def thousand_adapters(repeats: int) -> AsyncIterator[Figures]:
    """A generator's memory as 8 clients go through 1,000 different adapters with `adapter_cache_gb: 0.25`"""
    words, adapters = Words(SMALL, 0), random_adapters(SMALL, 1000, layers=6)
    model = generator(SMALL, adapters, preload=False, adapter_cache_gb=0.25, kv_cache_gb=0.05)
    with roundhouse(application({"base": model})) as server:
        [replica] = replicas_among(server.processes, "base")
        async with Client(server.url) as client:

            async def growth(body: Body) -> float:
                await client.stream(body)
                return float(replica.memory_info().rss - before) / 2**30

            await closed_loop(
                client.stream, (completion(words.tokens(128), 1, model="base") for _ in range(16)), 8
            )
            before = replica.memory_info().rss  # with its KV pool touched
            on_disk = sum(
                (folder / "adapter_model.safetensors").stat().st_size for folder in adapters.values()
            )
            for _ in range(repeats):
                bodies = (completion(words.tokens(2), 1, model=name) for name in adapters)
                grown, seconds = await closed_loop(growth, bodies, 8)
                yield {
                    "most growth, GB": max(grown),
                    "adapters, GB": on_disk / 2**30,
                    "loads/s": 1000 / seconds,
                }


async def prefix_reuse(repeats: int) -> AsyncIterator[Figures]:
    """First token with a 1,024-token prefix already seen and 16 new tokens: how many times sooner"""
    words = Words(SMALL, 0)
    async with _serving(base=generator(SMALL, random_adapters(SMALL, 1))) as client:
        for _ in range(repeats):
            prefix = words.tokens(1024)
            bodies = [completion(prefix + words.tokens(16), 1, model="lora0") for _ in range(2)]
            cold, warm = [(await client.stream(body)).first_token for body in bodies]
            yield {"times sooner": cold / warm, "cold, ms": 1000 * cold, "warm, ms": 1000 * warm}


async def constrained(repeats: int) -> AsyncIterator[Figures]:
    """What a JSON schema on every request costs, as a share of throughput at 16 clients over 8 adapters"""
    words, work = Words(SMALL, 0), Generate(16, 16, adapters=8)
    fields = {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer"},
        "note": {"type": "string"},
    }
    person = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    held = {"guided_json": {"type": "array", "items": person, "minItems": 20}}  # too long to end early
    async with _serving(base=generator(SMALL, random_adapters(SMALL, 8))) as client:
        for _ in range(repeats):
            free = (await work(client, _select, words))["tokens/s"]
            bound = (await work(client, lambda adapter: _select(adapter) | held, words))["tokens/s"]
            yield {"cost": 1 - bound / free, "free, tokens/s": free, "constrained, tokens/s": bound}


async def long_prompt(repeats: int) -> AsyncIterator[Figures]:
    """Longest pause of 8 streams while a 2,048-token prompt arrives, as a share of its prefill when alone"""
    words = Words(SMALL, 0)
    async with _serving(base=generator(SMALL, random_adapters(SMALL, 8))) as client:
        for _ in range(repeats):
            prefill = (await client.stream(completion(words.tokens(2048), 1, model="lora0"))).first_token
            bodies = [completion(words.tokens(16), 200, **_select(index)) for index in range(8)]
            running = asyncio.gather(*map(client.stream, bodies))
            await asyncio.sleep(1)
            late = await client.stream(completion(words.tokens(2048), 1, model="lora0"))
            streams = await running
            if not all(s.arrivals[0] < late.sent and late.arrivals[0] < s.arrivals[-1] for s in streams):
                raise RuntimeError("The streams did not run throughout the prefill.")
            pause = max(pause for stream in streams for pause in stream.pauses)
            yield {"share": pause / prefill, "longest pause, ms": 1000 * pause, "prefill, ms": 1000 * prefill}


def _speculation(model: str, setting: Any) -> Experiment:
    async def experiment(repeats: int) -> AsyncIterator[Figures]:
        tokenizer = AutoTokenizer.from_pretrained(model)
        async with _serving(
            off=generator(model, speculation=False), on=generator(model, speculation=setting)
        ) as client:

            async def speedup(questions: list[str], repeat: int) -> float:
                seconds = {"off": 0.0, "on": 0.0}
                for question in questions:
                    chat = [
                        {"role": "system", "content": f"Conversation {repeat}."},
                        {"role": "user", "content": question},
                    ]
                    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
                    streams = {
                        name: await client.stream(completion(prompt, TOKENS_OUT, model=name))
                        for name in seconds
                    }
                    if streams["on"].text != streams["off"].text:
                        raise RuntimeError("Speculation changed the text.")
                    for name, stream in streams.items():
                        seconds[name] += stream.arrivals[-1] - stream.sent
                return seconds["off"] / seconds["on"]

            for repeat in range(repeats):
                yield {
                    "copying": await speedup(COPYING, repeat),
                    "inventing": await speedup(INVENTING, repeat),
                }

    return experiment


async def routing(repeats: int) -> AsyncIterator[Figures]:
    """Time that routing a short, new prompt adds on an idle server, at p50"""
    words = Words(SMALL, 0)
    router = {"kind": "router", "source": ENCODER, "examples": "./demos/routes.csv", "default": "base"}
    async with _serving(base=generator(SMALL), auto=router) as client:
        for _ in range(repeats):
            times: dict[str, list[float]] = {"base": [], "auto": []}
            for name in list(times) * 40:
                await asyncio.sleep(0.05)
                times[name].append(
                    (await client.stream(completion(words.text(10, 10), 1, model=name))).first_token
                )
            direct, routed = (1000 * statistics.median(seconds) for seconds in times.values())
            yield {"added, ms": routed - direct, "direct, ms": direct}


async def sharing(repeats: int) -> AsyncIterator[Figures]:
    """Generating and embedding at once: the sum of each one's throughput as a share of its own alone"""
    words, encoder_words = Words(SMALL, 0), Words(ENCODER, 0)
    generate, embed = Generate(16, 16, adapters=8), Embed(4, 4, 32)
    embedder = {"kind": "embedder", "source": ENCODER}
    async with _serving(base=generator(SMALL, random_adapters(SMALL, 8)), embed=embedder) as client:
        for _ in range(repeats):
            tokens_alone = (await generate(client, _select, words))["tokens/s"]
            texts_alone = (await embed(client, lambda _: {"model": "embed"}, encoder_words))["texts/s"]
            plenty = replace(embed, requests=200).bodies(lambda _: {"model": "embed"}, encoder_words)
            generating = asyncio.create_task(generate(client, _select, words))
            meanwhile = itertools.takewhile(lambda _, task=generating: not task.done(), plenty)
            began = time.perf_counter()
            counts, _ = await closed_loop(client.embed, meanwhile, embed.clients)
            await generating
            seconds = time.perf_counter() - began  # until both are done, so that neither runs for free
            tokens, texts = (
                generate.requests * TOKENS_OUT / seconds / tokens_alone,
                sum(counts) / seconds / texts_alone,
            )
            yield {"together": tokens + texts, "generation": tokens, "embedding": texts}


async def overhead(repeats: int) -> AsyncIterator[Figures]:
    """What HTTP and Ray cost, as a share of the bare engine's throughput at 16 clients over 8 adapters"""
    words, work, adapters = Words(SMALL, 0), Generate(16, 16, adapters=8), random_adapters(SMALL, 8)
    engine = AsyncEngine("base", GeneratorConfig(source=SMALL), fetch(SMALL), CORES)
    files = {k: AdapterFiles("base", str(path), None, adapter_digest(path)) for k, path in adapters.items()}

    async def ask(body: Body) -> None:
        target = Target(body["model"], adapter=files.get(body["model"]))
        request = GenerateRequest(target, body["prompt"], SamplingParams(0), TOKENS_OUT, ignore_eos=True)
        async for _ in engine.generate(request):
            pass

    with roundhouse(application({"base": generator(SMALL, adapters)})) as server:
        for _ in range(repeats):
            with server.suspended():
                _, seconds = await closed_loop(ask, work.bodies(_select, words), work.clients)
            async with Client(server.url) as client:
                served = (await work(client, _select, words))["tokens/s"]
            bare = work.requests * TOKENS_OUT / seconds
            yield {"cost": 1 - served / bare, "bare, tokens/s": bare, "served, tokens/s": served}
    engine.close()


EXPERIMENTS: dict[str, Experiment] = {
    "Wide: kinds of adapter": kinds_of_adapter,
    "Wide: each way in": each_way_in,
    "200 adapters, against 8": many_adapters,
    "1,000 adapters": thousand_adapters,
    "Prefix reuse": prefix_reuse,
    "Disk cache after a restart": after_restart,
    "Constrained decoding": constrained,
    "Steering": steering_cost,
    "A long prompt among streams": long_prompt,
    "Speculation by lookup, 135M: speed-up": _speculation(SMALL, True),
    "Speculation by 135M for 360M: speed-up": _speculation(LARGE, {"draft_model": SMALL}),
    "Adapters on a Granite MoE's experts": expert_adapters,
    **{f"Expert cache of {share:.0%}": expert_cache(share) for share in (0.125, 0.25, 0.5, 0.75, 1)},
    "Granite against a Llama of its shape": granite_against_llama,
    "Streaming to 16 clients": smoothness,
    "Streaming to 256 clients": many_streams,
    "Overload": under_overload,
    "Routing": routing,
    "Sharing the cores": sharing,
    "HTTP and Ray": overhead,
    "Power limit": power_limit,
}
