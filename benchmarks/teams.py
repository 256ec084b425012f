"""What a batch or another key's flood costs a live client, and the server's memory during a large batch."""

import argparse
import asyncio
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import aiohttp
import openai

from benchmarks.cluster.promises import Figures, describe
from benchmarks.inputs import ENCODER, SMALL
from benchmarks.load import Body, Client, closed_loop, completion
from benchmarks.servers import Server, generator, roundhouse
from tests.servers import replicas_among, serve_file

_ADMIN_KEY = "admin"
_LIVE_REQUESTS, _TOKENS = 12, 32


def _prompts(count: int, tokens: int = _TOKENS) -> Iterable[Body]:
    """Requests that share no prefix with each other or with earlier ones."""
    return (completion(f"{time.time_ns()} Tell me a story.", tokens, model="base") for _ in range(count))


def _new_key(server: Server, name: str) -> str:
    admin = openai.OpenAI(base_url=server.url, api_key=_ADMIN_KEY)
    return str(admin.post("/keys", body={"name": name}, cast_to=object)["key"])


def _start_batch(client: openai.OpenAI, endpoint: str, bodies: Iterable[Body]) -> str:
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as lines:
        lines.writelines(json.dumps({"custom_id": str(n), "body": b}) + "\n" for n, b in enumerate(bodies))
        lines.flush()
        file = client.files.create(file=Path(lines.name), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h").id


def _wait(client: openai.OpenAI, batch: str, on_poll: Callable[[int], None] = lambda _: None) -> float:
    """Return the seconds until a batch has ended. `on_poll` gets the number of lines that are done."""
    began = time.perf_counter()
    while (state := client.batches.retrieve(batch)).status not in ("completed", "cancelled"):
        on_poll(state.request_counts.completed)
        time.sleep(0.5)
    assert state.status == "cancelled" or not state.request_counts.failed
    return time.perf_counter() - began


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
            with suppress(RuntimeError, aiohttp.ClientError):  # a 429 or a 504
                await client.stream(body)
            await asyncio.sleep(1)

    async with Client(server.url, key) as client:
        await asyncio.gather(*(send(client) for _ in range(100)))


async def sharing(server: Server) -> Figures:
    await _throughput(server, None)  # to warm up
    figures = {"16 clients before any key exists, tokens/s": await _throughput(server, None)}
    live, other = _new_key(server, "live"), _new_key(server, "other")
    figures["16 clients with a team's key, tokens/s"] = await _throughput(server, other)
    sdk = openai.OpenAI(base_url=server.url, api_key=other)
    await asyncio.sleep(3)  # until the server counts as idle
    figures["a batch alone, tokens/s"] = (
        192 * _TOKENS / _wait(sdk, _start_batch(sdk, "/v1/completions", _prompts(192)))
    )
    figures |= await _live(server, live, "one client alone")

    batch = _start_batch(sdk, "/v1/completions", _prompts(2000, tokens=200))
    await asyncio.sleep(5)
    figures |= await _live(server, live, "beside a batch")
    _wait(sdk, sdk.batches.cancel(batch).id)

    flood = asyncio.create_task(_flood(server, other))
    await asyncio.sleep(5)
    figures |= await _live(server, live, "beside a flood")
    flood.cancel()
    return figures


def memory(server: Server, lines: int) -> Figures:
    sdk = openai.OpenAI(base_url=server.url, api_key=_ADMIN_KEY)
    processes = {name: replicas_among(server.processes, name)[0] for name in ("registry", "ingress")}
    peaks: dict[str, float] = {}

    def sample(done: int) -> None:
        for name, process in processes.items():
            key = f"{name}'s peak in the {'first tenth' if done < lines / 10 else 'rest'}, MB"
            peaks[key] = max(peaks.get(key, 0), process.memory_info().rss / 1e6)

    before = {f"{name} before, MB": process.memory_info().rss / 1e6 for name, process in processes.items()}
    bodies = ({"model": "embed", "input": f"This is sentence number {n}."} for n in range(lines))
    seconds = _wait(sdk, batch := _start_batch(sdk, "/v1/embeddings", bodies), sample)
    with sdk.files.with_streaming_response.content(sdk.batches.retrieve(batch).output_file_id) as output:
        for number, line in enumerate(output.iter_lines()):
            assert json.loads(line)["custom_id"] == str(number)
            if number % 1000 == 0:
                sample(lines)
        megabytes = int(output.headers["Content-Length"]) / 1e6
    figures = {"lines": number + 1, "lines a second": lines / seconds, "output file, MB": megabytes}
    return figures | dict(sorted((before | peaks).items()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.teams", description=__doc__)
    parser.add_argument("part", choices=["sharing", "memory"])
    parser.add_argument("--lines", type=int, default=50_000, help="default: %(default)s")
    arguments = parser.parse_args()
    os.environ["ROUNDHOUSE_ADMIN_KEY"] = _ADMIN_KEY
    if arguments.part == "sharing":
        with roundhouse(serve_file({"base": generator(SMALL)})) as server:
            print(describe(asyncio.run(sharing(server))))
    else:
        with roundhouse(serve_file({"embed": {"kind": "embedder", "source": ENCODER}})) as server:
            print(describe(memory(server, arguments.lines)))


if __name__ == "__main__":
    main()
