"""Asking a generator in this process."""

import asyncio
from dataclasses import dataclass, field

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
    reasoning: str
    calls: list
    deltas: list = field(compare=False)

    @classmethod
    def of(cls, cached, deltas):
        pieces = [piece for delta in deltas for piece in delta.calls]
        return cls(
            cached,
            [token for delta in deltas for token in delta.token_ids],
            "".join(delta.text for delta in deltas),
            deltas[-1].finish_reason,
            "".join(delta.reasoning for delta in deltas),
            [(c.name, "".join(p.arguments for p in pieces if p.index == c.index)) for c in pieces if c.name],
            deltas,
        )


def request(model="base", prompt=PROMPT, sampling=GREEDY, max_tokens=40, **options):
    return GenerateRequest(Target(model), prompt, sampling, max_tokens, **options)


async def answer(generator, request):
    started, *deltas = [event async for event in generator.generate(request)]
    return Answer.of(started.cached_tokens, deltas)


def alone(generator, request):
    return asyncio.run(answer(generator, request))


def together(generator, requests):
    async def run():
        return await asyncio.gather(*(answer(generator, r) for r in requests), return_exceptions=True)

    return asyncio.run(run())
