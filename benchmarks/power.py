"""How closely a generator's CPU use follows its `power_percent`."""

import os
from collections.abc import AsyncIterator
from unittest import mock

from benchmarks.inputs import SMALL, Words
from benchmarks.servers import application, generator, roundhouse
from benchmarks.workloads import Figures
from tests.load import Body, Client, call, closed_loop, completion
from tests.servers import replicas_among

_ADMIN_KEY = "benchmark"
_TOKENS_OUT = 128


async def power_limit(repeats: int) -> AsyncIterator[Figures]:
    """A generator's CPU time over wall time at `power_percent: 50`, as a share of that at 100"""
    words, config = Words(SMALL, 0), application({"base": generator(SMALL)})
    with mock.patch.dict(os.environ, ROUNDHOUSE_ADMIN_KEY=_ADMIN_KEY), roundhouse(config) as server:
        [replica] = replicas_among(server.processes, "base")
        async with Client(server.url) as client:

            async def run(percent: int, bodies: list[Body]) -> tuple[float, list[str]]:
                """Return the cores that the replica used, and its texts."""
                call(
                    "PUT", f"{server.url}/generators/base/power", _ADMIN_KEY, json={"power_percent": percent}
                )
                before = sum(replica.cpu_times()[:2])
                streams, seconds = await closed_loop(client.stream, bodies, len(bodies))
                return (sum(replica.cpu_times()[:2]) - before) / seconds, sorted(s.text for s in streams)

            for _ in range(repeats):
                figures = {}
                for clients in (1, 16):
                    bodies = [completion(words.tokens(8), _TOKENS_OUT, model="base") for _ in range(clients)]
                    (full, expected), (half, texts) = await run(100, bodies), await run(50, bodies)
                    if texts != expected:
                        raise RuntimeError("The limit changed the text.")
                    figures |= {f"share, batch of {clients}": half / full, f"cores, batch of {clients}": full}
                yield figures
