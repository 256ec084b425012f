"""The HTTP client of the scenarios and the benchmarks, and the loops that make load with it."""

import asyncio
import json
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeVar

import aiohttp
import httpx
import numpy as np

Body = dict[str, Any]
Result = TypeVar("Result")
BROKEN = 0  # in place of a status: the stream had an error or too few tokens, or the connection ended
_PATIENCE_S = 900
_blocking = httpx.Client(trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


class RequestFailed(Exception):
    def __init__(self, text: str, status: int = BROKEN) -> None:
        super().__init__(f"{status} {text}")
        self.text, self.status = text, status


@dataclass
class Stream:
    sent: float
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    tokens: int = 0
    prompt_tokens: int = 0
    fingerprint: str = ""

    @property
    def first_token(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def pauses(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


@dataclass(frozen=True)
class Outcome:
    sent: float
    ended: float
    status: int
    text: str  # the answer, or else what went wrong
    fingerprint: str = ""

    @property
    def seconds(self) -> float:
        return self.ended - self.sent


def completion(prompt: list[int] | str | list[Body], tokens: int, **fields: Any) -> Body:
    """Return a request for exactly `tokens` tokens, greedy and streamed. The prompt may be a chat."""
    options = {
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    key = "messages" if prompt and isinstance(prompt[0], dict) else "prompt"
    return {key: prompt, "max_tokens": tokens} | options | fields


def call(
    method: str, url: str, key: str = "", timeout: float = _PATIENCE_S, **options: Any
) -> httpx.Response:
    """Send one request that is no part of the load, and block until it is answered."""
    try:
        response = _blocking.request(method, url, headers=_headers(key), timeout=timeout, **options)
    except httpx.HTTPError as error:
        raise RequestFailed(repr(error)) from error
    if response.is_error:
        raise RequestFailed(response.text, response.status_code)
    return response


def _text_of(choice: Body) -> str | None:
    """Return the text of a stream's chunk, or None for one that only opens or closes a chat's message."""
    return str(choice["text"]) if "text" in choice else choice["delta"].get("content") or None


def _headers(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


class Client(AbstractAsyncContextManager["Client"]):
    """Sends load, and notes when each piece of an answer arrives. It is light, as it shares the cores."""

    def __init__(self, url: str, key: str | None = None, keep_alive: bool = True) -> None:
        self._session = aiohttp.ClientSession(
            url.rstrip("/") + "/",
            headers=_headers(key),
            timeout=aiohttp.ClientTimeout(total=_PATIENCE_S),
            connector=aiohttp.TCPConnector(limit=0, force_close=not keep_alive),
        )

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def stream(self, body: Body, on_chunk: Callable[[Stream], None] = lambda _: None) -> Stream:
        stream = Stream(time.perf_counter())
        async with await self._post(
            "chat/completions" if "messages" in body else "completions", body
        ) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    if "error" in chunk:
                        raise RequestFailed(str(chunk["error"]))
                    stream.fingerprint = chunk.get("system_fingerprint") or ""
                    if chunk["choices"] and (text := _text_of(chunk["choices"][0])) is not None:
                        stream.arrivals.append(time.perf_counter())
                        stream.text += text
                        on_chunk(stream)
                    if chunk.get("usage"):
                        stream.tokens = chunk["usage"]["completion_tokens"]
                        stream.prompt_tokens = chunk["usage"]["prompt_tokens"]
        if body.get("ignore_eos") and "n" not in body and stream.tokens != body["max_tokens"]:
            raise RequestFailed(f"Asked for {body['max_tokens']} tokens and got {stream.tokens}.")
        return stream

    async def complete(self, body: Body) -> None:
        """Wait for the whole answer."""
        await self.post("completions", body | {"stream": False, "stream_options": None})

    async def post(self, route: str, body: Body) -> None:
        async with await self._post(route, body) as response:
            await response.read()

    async def embed(self, body: Body) -> int:
        """Return the number of vectors."""
        async with await self._post("embeddings", {"encoding_format": "base64"} | body) as response:
            return len((await response.json())["data"])

    async def attempt(self, body: Body) -> Outcome:
        """Send a completion, or embeddings if the body has an `input`. A failure is returned, not raised."""
        sent, status, text, fingerprint = time.perf_counter(), 200, "", ""
        try:
            if "input" not in body:
                stream = await self.stream(body)
                text, fingerprint = stream.text, stream.fingerprint
            elif await self.embed(body) != len(body["input"]):
                status, text = BROKEN, "Vectors are missing."
        except RequestFailed as failure:
            status, text = failure.status, failure.text
        except aiohttp.ClientError as error:
            status, text = BROKEN, repr(error)
        return Outcome(sent, time.perf_counter(), status, text, fingerprint)

    async def probe(self, path: str) -> None:
        async with self._session.get(path):
            pass

    async def _post(self, route: str, body: Body) -> aiohttp.ClientResponse:
        response = await self._session.post(route, json=body)
        if not response.ok:
            raise RequestFailed(await response.text(), response.status)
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


async def open_loop(
    send: Callable[[Body], Awaitable[Result]], bodies: Iterator[Body], rate: float, seconds: float
) -> list[Result]:
    """Send `rate` requests a second, whether or not the earlier ones have been answered."""
    began, tasks = time.perf_counter(), []
    for index in range(math.ceil(rate * seconds)):
        await asyncio.sleep(began + index / rate - time.perf_counter())
        tasks.append(asyncio.ensure_future(send(next(bodies))))
    return await asyncio.gather(*tasks)


def having(outcomes: Sequence[Outcome], *statuses: int) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.status in statuses]


def errors(outcomes: Sequence[Outcome], *allowed: int) -> list[str]:
    return [f"{each.status} {each.text}" for each in outcomes if each.status not in (200, *allowed)]


def latency(outcomes: Sequence[Outcome], percentile: float) -> float:
    """Return a percentile of the requests' seconds, or 0 if there are none."""
    return float(np.percentile([outcome.seconds for outcome in outcomes] or [0], percentile))


def goodput(outcomes: list[Outcome]) -> float:
    seconds = max(each.ended for each in outcomes) - min(each.sent for each in outcomes)
    return len(having(outcomes, 200)) / seconds
