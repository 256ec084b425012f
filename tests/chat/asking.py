"""Asking a generator in this process."""

import asyncio
from dataclasses import dataclass

from app.messages import GenerateRequest, Sampling, Target

NAMES = ["base", "a", "b"]
PROMPT = list(range(100, 170))
GREEDY = Sampling(temperature=0)


@dataclass
class Answer:
    cached: int
    tokens: list
    text: str
    finish: str


def request(model="base", prompt=PROMPT, sampling=GREEDY, max_tokens=40, **options):
    return GenerateRequest(Target(model), prompt, sampling, max_tokens, **options)


async def answer(generator, request):
    started, *deltas = [event async for event in generator.generate(request)]
    tokens = [token for delta in deltas for token in delta.token_ids]
    return Answer(started.cached_tokens, tokens, "".join(d.text for d in deltas), deltas[-1].finish_reason)


def alone(generator, request):
    return asyncio.run(answer(generator, request))


def together(generator, requests):
    async def run():
        return await asyncio.gather(*(answer(generator, r) for r in requests), return_exceptions=True)

    return asyncio.run(run())
