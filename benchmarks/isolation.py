"""What one client's heavy or abusive request costs the others, at a usual size and at ten times that."""

import argparse
import asyncio
import json
import multiprocessing
import socket
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit

from benchmarks.inputs import ENCODER, SMALL
from benchmarks.servers import Server, application, generator, parse_with_settings, roundhouse
from tests.load import Client, Stream, completion
from tests.servers import replicas_among

HELLO = [{"role": "user", "content": "Hello"}]


def _post(route: str, body: object, headers: bytes = b"") -> bytes:
    content = json.dumps(body).encode()
    head = f"POST {route} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {len(content)}\r\n"
    return head.encode() + headers + b"\r\n" + content


def _chat(**fields: object) -> bytes:
    return _post("/v1/chat/completions", {"model": "base", "messages": HELLO, "max_tokens": 1} | fields)


def _earlier_calls(size: int) -> bytes:
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"x": [0] * 140_000})}}
    return _chat(messages=[{"role": "assistant", "tool_calls": [call] * 6 * size}])


def _tools(size: int) -> bytes:
    functions = ({"name": f"f{number}", "description": "<|im_end|>" * 80 * size} for number in range(512))
    return _chat(tools=[{"type": "function", "function": each} for each in functions])


def _echo(size: int) -> bytes:
    body = {"model": "base", "prompt": [*range(100, 600)], "echo": True, "logprobs": 20, "max_tokens": 1}
    return _post("/v1/completions", body | {"n": 8 * size})


def _parts(size: int) -> bytes:
    return _chat(messages=[{"role": "user", "content": [{"type": "text", "text": ""}] * 10}] * 300 * size)


REQUESTS: dict[str, Callable[[int], bytes]] = {
    "A header of 8 MiB": lambda size: _post("/health", {}, b"A: " + b"a" * 2**23 * size + b"\r\n"),
    "200,000 unknown keys": lambda size: _chat(**dict.fromkeys(map(str, range(200_000 * size)))),
    "6 earlier calls of 140,000 values": _earlier_calls,
    "0.4 MiB of special tokens in tools": _tools,
    "A prompt of 6 MB": lambda size: _chat(
        messages=[{"role": "user", "content": "word " * 1_200_000 * size}]
    ),
    "3,000 content parts": _parts,
    "Echo of 500 tokens with 20 logprobs, n = 8": _echo,
    "200,000 token ids to embed, too long": lambda size: _post(
        "/v1/embeddings", {"model": "embed", "input": [[1000] * 1000] * 200 * size}
    ),
}


def _send(port: int, name: str, size: int) -> tuple[str, float]:
    """Return the status of a request, and the seconds that it took."""
    request = REQUESTS[name](size)
    began, reply = time.perf_counter(), b""
    with socket.create_connection(("127.0.0.1", port)) as connection:
        with suppress(ConnectionError):  # it is refused before all of it is sent
            connection.sendall(request)
        with suppress(ConnectionError):
            while piece := connection.recv(2**20):
                reply = reply or piece
    return reply[9:12].decode() or "reset", time.perf_counter() - began


class Bystanders:
    """A stream and a health probe, which note their longest waits, and the server's peak memory."""

    def __init__(self, server: Server) -> None:
        self._processes = [p for name in ("ingress", "base") for p in replicas_among(server.processes, name)]
        self.reset()

    def reset(self) -> None:
        self.stream_gap = self.health_wait = 0.0
        self._usual_bytes = self._peak_bytes = self._resident_bytes()

    @property
    def growth_mb(self) -> float:
        return (self._peak_bytes - self._usual_bytes) / 1e6

    async def stream(self, client: Client) -> None:
        def note_gap(stream: Stream) -> None:
            last_two = stream.arrivals[-2:]
            self.stream_gap = max(self.stream_gap, last_two[-1] - last_two[0])

        while True:
            await client.stream(completion("Once", 1000, model="base"), note_gap)

    async def probe(self, client: Client) -> None:
        while True:
            began = time.perf_counter()
            await client.probe("/health")
            self.health_wait = max(self.health_wait, time.perf_counter() - began)
            self._peak_bytes = max(self._peak_bytes, self._resident_bytes())
            await asyncio.sleep(0.02)

    def _resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._processes)


def _row(title: str, *cells: object) -> str:
    return title.ljust(44) + "".join(f"{cell:>16}" for cell in cells)


async def measure() -> None:
    models = {"base": generator(SMALL), "embed": {"kind": "embedder", "source": ENCODER}}
    sender = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with roundhouse(application(models)) as server, sender:
        bystanders, port, loop = (
            Bystanders(server),
            urlsplit(server.url).port or 0,
            asyncio.get_running_loop(),
        )
        await loop.run_in_executor(sender, _send, port, "3,000 content parts", 1)  # it imports this module
        async with Client(server.url) as client:
            tasks = [asyncio.create_task(each(client)) for each in (bystanders.stream, bystanders.probe)]
            await asyncio.sleep(1)
            print(_row("", "status", "seconds", "/health, ms", "stream gap, ms", "growth, MB"))
            for name in REQUESTS:
                for size in (1, 10):
                    bystanders.reset()
                    status, seconds = await loop.run_in_executor(sender, _send, port, name, size)
                    await asyncio.sleep(0.5)
                    figures = (
                        1000 * bystanders.health_wait,
                        1000 * bystanders.stream_gap,
                        bystanders.growth_mb,
                    )
                    title = name if size == 1 else "  ten times that"
                    print(_row(title, status, f"{seconds:.2f}", *map(round, figures)))
            for task in tasks:
                task.cancel()


def main(parser: argparse.ArgumentParser) -> None:
    parse_with_settings(parser)
    asyncio.run(measure())
