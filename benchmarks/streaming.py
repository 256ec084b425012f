"""Experiments on how smoothly text is streamed, what that costs, and how it holds up under overload."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.inputs import SMALL, Words
from benchmarks.servers import application, generator, roundhouse
from benchmarks.workloads import TOKENS_OUT, Figures
from tests.load import Body, Client, closed_loop, completion, errors, goodput, having, latency, open_loop


def _application(slots: int, **limits: int) -> dict[str, Any]:
    config = application({"base": generator(SMALL, kv_cache_gb=2)})
    config["applications"][0]["deployments"] = [{"name": "base", "max_ongoing_requests": slots} | limits]
    return config


async def smoothness(repeats: int) -> AsyncIterator[Figures]:
    """16 clients that stream, against the same clients when they wait for whole answers"""
    words = Words(SMALL, 0)
    with roundhouse(_application(16)) as server:
        async with Client(server.url) as client:

            def bodies() -> list[Body]:
                return [completion(words.tokens(128), TOKENS_OUT, model="base") for _ in range(16)]

            await closed_loop(client.stream, bodies(), 16)  # the KV cache's memory is touched once
            for _ in range(repeats):
                streams, streamed_s = await closed_loop(client.stream, bodies(), 16)
                _, whole_s = await closed_loop(client.complete, bodies(), 16)
                pauses = [pause for stream in streams for pause in stream.pauses]
                yield {
                    "tokens in a chunk": 16 * TOKENS_OUT / sum(len(stream.arrivals) for stream in streams),
                    "throughput lost": 1 - whole_s / streamed_s,
                    "between chunks p50, ms": 1000 * float(np.median(pauses)),
                    "tokens/s": 16 * TOKENS_OUT / streamed_s,
                }


async def many_streams(repeats: int) -> AsyncIterator[Figures]:
    """256 streams. Once all decode, a step gives each a token, and their chunks should arrive together."""
    words = Words(SMALL, 0)
    with roundhouse(_application(256)) as server:
        async with Client(server.url) as client:
            for _ in range(repeats):
                bodies = [
                    completion(words.tokens(2), 24, model="base", return_token_ids=True) for _ in range(256)
                ]
                streams = await asyncio.gather(*map(client.stream, bodies))
                began = max(stream.arrivals[0] for stream in streams)
                ended = min(stream.arrivals[-1] for stream in streams)
                steady = [
                    replace(s, arrivals=[t for t in s.arrivals if began <= t <= ended]) for s in streams
                ]
                arrivals = np.sort([time for stream in steady for time in stream.arrivals])
                step_s = float(np.median([pause for stream in steady for pause in stream.pauses]))
                bursts = np.split(arrivals, np.flatnonzero(np.diff(arrivals) > step_s / 3) + 1)
                yield {
                    "tokens in a chunk": 256
                    * 24
                    / sum(len(stream.arrivals) - 1 for stream in streams),  # less the prompt's ids
                    "step, ms": 1000 * step_s,
                    "a step's first to last, ms": 1000 * max(float(np.ptp(burst)) for burst in bursts),
                    "longest gap, ms": 1000 * max(pause for stream in steady for pause in stream.pauses),
                }


async def under_overload(repeats: int) -> AsyncIterator[Figures]:
    """Goodput during a minute at ten times capacity, as a share of that of 16 clients"""
    words, config = Words(SMALL, 0), _application(16, max_queued_requests=32)
    config["applications"][0]["args"]["models"]["base"]["max_queue_wait_s"] = 8
    bodies = (completion(words.tokens(128), TOKENS_OUT, model="base") for _ in itertools.count())
    with roundhouse(config) as server:
        async with Client(server.url) as caller:
            await closed_loop(caller.attempt, itertools.islice(bodies, 16), 16)
            for _ in range(repeats):
                capacity = goodput((await closed_loop(caller.attempt, itertools.islice(bodies, 64), 16))[0])
                outcomes = await open_loop(caller.attempt, bodies, 10 * capacity, 60)
                yield {
                    "share": goodput(outcomes) / capacity,
                    "capacity, answers/s": capacity,
                    "slowest 429, s": latency(having(outcomes, 429), 100),
                    "slowest 504, s": latency(having(outcomes, 504), 100),
                    "other errors": len(errors(outcomes, 429, 504)),
                }
