"""Load that goes on when it is refused, and notes what became of each request."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import aiohttp
import numpy as np

from benchmarks.load import Body, Client, completion

Result = TypeVar("Result")
MODELS = ("chat", "a", "b")  # the base and its adapters
BROKEN = 0  # in place of a status: the stream had an error or too few tokens, or the connection ended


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


class Caller(Client):
    async def attempt(self, body: Body) -> Outcome:
        """A completion, or embeddings if the body has an `input`."""
        sent, status, text, fingerprint = time.perf_counter(), 200, "", ""
        try:
            if "input" not in body:
                stream = await self.stream(body)
                text, fingerprint = stream.text, stream.fingerprint
            elif await self.embed(body) != len(body["input"]):
                status, text = BROKEN, "Vectors are missing."
        except aiohttp.ClientResponseError as refusal:
            status, text = refusal.status, refusal.message
        except (aiohttp.ClientError, RuntimeError) as error:
            status, text = BROKEN, repr(error)
        return Outcome(sent, time.perf_counter(), status, text, fingerprint)

    async def _post(self, route: str, body: Body) -> aiohttp.ClientResponse:
        response = await self._session.post(route, json=body)
        if not response.ok:
            raise aiohttp.ClientResponseError(
                response.request_info, (), status=response.status, message=await response.text()
            )
        return response


def completions(tokens: int, seed: int = 0) -> Iterator[Body]:
    """Greedy streams for each model in turn, with prompts of 48 tokens that share no prefix."""
    draws = random.Random(seed)
    for model in itertools.cycle(MODELS):
        yield completion(draws.choices(range(100, 8000), k=48), tokens, model=model)


async def open_loop(
    send: Callable[[Body], Awaitable[Result]], bodies: Iterator[Body], rate: float, seconds: float
) -> list[Result]:
    """`rate` requests a second, whether or not the earlier ones have been answered."""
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
    """0 if there are none."""
    return float(np.percentile([outcome.seconds for outcome in outcomes] or [0], percentile))


def goodput(outcomes: list[Outcome]) -> float:
    seconds = max(each.ended for each in outcomes) - min(each.sent for each in outcomes)
    return len(having(outcomes, 200)) / seconds
