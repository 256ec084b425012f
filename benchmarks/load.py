"""A light HTTP client that notes when each piece of an answer arrives. It shares the server's cores."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeVar

import aiohttp

Body = dict[str, Any]
Result = TypeVar("Result")


@dataclass
class Stream:
    sent: float
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    tokens: int = 0
    fingerprint: str = ""

    @property
    def first_token(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def pauses(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


def completion(prompt: list[int] | str, tokens: int, **fields: Any) -> Body:
    """Exactly `tokens` tokens, greedy and streamed."""
    options = {
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    return {"prompt": prompt, "max_tokens": tokens} | options | fields


class Client(AbstractAsyncContextManager["Client"]):
    def __init__(self, url: str, key: str | None = None) -> None:
        self._session = aiohttp.ClientSession(
            url.rstrip("/") + "/",
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(total=900),
            connector=aiohttp.TCPConnector(limit=0),
        )

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def stream(self, body: Body) -> Stream:
        stream = Stream(time.perf_counter())
        async with await self._post("completions", body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    if "error" in chunk:
                        raise RuntimeError(chunk["error"])
                    stream.fingerprint = chunk.get("system_fingerprint") or ""
                    if chunk["choices"]:
                        stream.arrivals.append(time.perf_counter())
                        stream.text += chunk["choices"][0]["text"]
                    if chunk.get("usage"):
                        stream.tokens = chunk["usage"]["completion_tokens"]
        if body.get("ignore_eos") and stream.tokens != body["max_tokens"]:
            raise RuntimeError(f"Asked for {body['max_tokens']} tokens and got {stream.tokens}.")
        return stream

    async def complete(self, body: Body) -> None:
        """Wait for the whole answer."""
        async with await self._post(
            "completions", body | {"stream": False, "stream_options": None}
        ) as response:
            await response.read()

    async def embed(self, body: Body) -> int:
        """Gives the number of vectors."""
        async with await self._post("embeddings", {"encoding_format": "base64"} | body) as response:
            return len((await response.json())["data"])

    async def _post(self, route: str, body: Body) -> aiohttp.ClientResponse:
        response = await self._session.post(route, json=body)
        if not response.ok:
            raise RuntimeError(f"{route} answered {response.status}: {await response.text()}")
        return response


async def closed_loop(
    send: Callable[[Body], Awaitable[Result]], bodies: Iterable[Body], clients: int
) -> tuple[list[Result], float]:
    """Each client sends the next body as soon as its last is answered. Gives the results and the seconds."""
    remaining, results = iter(bodies), []

    async def client() -> None:
        for body in remaining:
            results.append(await send(body))

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return results, time.perf_counter() - began
