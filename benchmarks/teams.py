"""What a batch or another key's flood costs a live client, and the server's memory during a large batch."""

import argparse
import asyncio
import json
import os
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from benchmarks.inputs import ENCODER, SMALL
from benchmarks.servers import Server, generator, parse_with_settings, roundhouse
from tests.load import Body, Client, call, closed_loop, completion
from tests.scenarios.promises import Figures, describe
from tests.servers import replicas_among, serve_file

_ADMIN_KEY = "admin"
_LIVE_REQUESTS, _TOKENS = 12, 32


def _prompts(count: int, tokens: int = _TOKENS) -> Iterable[Body]:
    """Requests that share no prefix with each other or with earlier ones."""
    return (completion(f"{time.time_ns()} Tell me a story.", tokens, model="base") for _ in range(count))


def _new_key(server: Server, name: str) -> str:
    return str(call("POST", f"{server.url}/keys", _ADMIN_KEY, json={"name": name}).json()["key"])


class Batches:
    """One key's calls to the Batch API."""

    def __init__(self, server: Server, key: str) -> None:
        self._url, self._key = server.url, key

    def start(self, endpoint: str, bodies: Iterable[Body]) -> str:
        lines = "".join(json.dumps({"custom_id": str(n), "body": b}) + "\n" for n, b in enumerate(bodies))
        file = self._call("POST", "files", files={"file": ("a.jsonl", lines)}, data={"purpose": "batch"})
        body = {"input_file_id": file["id"], "endpoint": endpoint, "completion_window": "24h"}
        return str(self._call("POST", "batches", json=body)["id"])

    def wait(self, batch: str, on_poll: Callable[[int], None] = lambda _: None) -> float:
        """Return the seconds until a batch has ended. `on_poll` gets the number of lines that are done."""
        began = time.perf_counter()
        while (state := self._call("GET", f"batches/{batch}"))["status"] not in ("completed", "cancelled"):
            on_poll(state["request_counts"]["completed"])
            time.sleep(0.5)
        assert state["status"] == "cancelled" or not state["request_counts"]["failed"]
        return time.perf_counter() - began

    def cancel(self, batch: str) -> None:
        self._call("POST", f"batches/{batch}/cancel")
        self.wait(batch)

    def output(self, batch: str) -> bytes:
        file = self._call("GET", f"batches/{batch}")["output_file_id"]
        return call("GET", f"{self._url}/files/{file}/content", self._key).content

    def _call(self, method: str, route: str, **options: Any) -> Any:
        return call(method, f"{self._url}/{route}", self._key, **options).json()


async def _live(server: Server, key: str, title: str) -> Figures:
    async with Client(server.url, key) as client:
        streams, seconds = await closed_loop(client.stream, _prompts(_LIVE_REQUESTS), clients=1)
    return {
        f"{title}: median first token, s": statistics.median(each.first_token for each in streams),
        f"{title}: slowest first token, s": max(each.first_token for each in streams),
        f"{title}: tokens/s": _LIVE_REQUESTS * _TOKENS / seconds,
    }


async def _throughput(server: Server, key: str | None) -> float:
    async with Client(server.url, key) as client:
        _, seconds = await closed_loop(client.complete, _prompts(96), clients=16)
    return 96 * _TOKENS / seconds


async def _flood(server: Server, key: str) -> None:
    async def send(client: Client) -> None:
        for body in _prompts(10**6, tokens=1000):
            await client.attempt(body)  # it may get a 429 or a 504
            await asyncio.sleep(1)

    async with Client(server.url, key) as client:
        await asyncio.gather(*(send(client) for _ in range(100)))


async def sharing(server: Server) -> Figures:
    await _throughput(server, None)  # to warm up
    figures = {"16 clients before any key exists, tokens/s": await _throughput(server, None)}
    live, other = _new_key(server, "live"), _new_key(server, "other")
    figures["16 clients with a team's key, tokens/s"] = await _throughput(server, other)
    batches = Batches(server, other)
    await asyncio.sleep(3)  # until the server counts as idle
    figures["a batch alone, tokens/s"] = (
        192 * _TOKENS / batches.wait(batches.start("/v1/completions", _prompts(192)))
    )
    figures |= await _live(server, live, "one client alone")

    batch = batches.start("/v1/completions", _prompts(2000, tokens=200))
    await asyncio.sleep(5)
    figures |= await _live(server, live, "beside a batch")
    batches.cancel(batch)

    flood = asyncio.create_task(_flood(server, other))
    await asyncio.sleep(5)
    figures |= await _live(server, live, "beside a flood")
    flood.cancel()
    return figures


def memory(server: Server, lines: int) -> Figures:
    batches = Batches(server, _ADMIN_KEY)
    processes = {name: replicas_among(server.processes, name)[0] for name in ("registry", "ingress")}
    peaks: dict[str, float] = {}

    def sample(done: int) -> None:
        for name, process in processes.items():
            key = f"{name}'s peak in the {'first tenth' if done < lines / 10 else 'rest'}, MB"
            peaks[key] = max(peaks.get(key, 0), process.memory_info().rss / 1e6)

    before = {f"{name} before, MB": process.memory_info().rss / 1e6 for name, process in processes.items()}
    bodies = ({"model": "embed", "input": f"This is sentence number {n}."} for n in range(lines))
    seconds = batches.wait(batch := batches.start("/v1/embeddings", bodies), sample)
    with ThreadPoolExecutor(1) as pool:
        download = pool.submit(batches.output, batch)
        while not wait([download], timeout=0.05).done:
            sample(lines)
    output = download.result()
    assert [int(json.loads(line)["custom_id"]) for line in output.splitlines()] == list(range(lines))
    figures = {"lines": lines, "lines a second": lines / seconds, "output file, MB": len(output) / 1e6}
    return figures | dict(sorted((before | peaks).items()))


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("part", choices=["sharing", "memory"])
    parser.add_argument("--lines", type=int, default=50_000, help="default: %(default)s")
    arguments = parse_with_settings(parser)
    os.environ["ROUNDHOUSE_ADMIN_KEY"] = _ADMIN_KEY
    if arguments.part == "sharing":
        with roundhouse(serve_file({"base": generator(SMALL)})) as server:
            print(describe(asyncio.run(sharing(server))))
    else:
        with roundhouse(serve_file({"embed": {"kind": "embedder", "source": ENCODER}})) as server:
            print(describe(memory(server, arguments.lines)))
