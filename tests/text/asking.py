"""Asking a generator in this process."""

import asyncio
from dataclasses import dataclass, field, replace

from app.engine.async_engine import AsyncEngine
from app.kernels.cpu.kv_blocks import FAST_KV_DTYPE
from app.kernels.interface import AttentionSpec
from app.messages import AdapterFiles, GenerateRequest, SamplingParams, Target
from app.sources.adapter_files import adapter_digest

KV_TOKEN_BYTES = 2 * AttentionSpec(6, 2, 12).kv_bytes_per_token(FAST_KV_DTYPE)  # in the two layers of "base"
NAMES = ["base", "a", "b"]
PROMPT = list(range(100, 170))
GREEDY = SamplingParams(temperature=0)


class EngineWithAdapters(AsyncEngine):
    """An engine that finds an adapter's files by its name, which in a server is the gateway's job."""

    def __init__(self, config, folder, adapters, threads, draft=None):
        super().__init__("base", config, folder, threads, draft)
        self.files = {
            name: AdapterFiles("base", str(path), None, adapter_digest(path))
            for name, path in adapters.items()
        }

    def generate(self, request):
        return super().generate(self._with_files(request))

    def call(self, request):
        return super().call(self._with_files(request))

    def _with_files(self, request):
        files = request.target.adapter or self.files.get(request.target.model)
        return replace(request, target=replace(request.target, adapter=files))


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
