"""The work that is timed. A workload gives its figures by name, the one that matters most first."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import numpy as np

from benchmarks.inputs import Words
from tests.load import Body, Client, closed_loop, completion

Figures = dict[str, float]
Select = Callable[[int | None], Body]
Workload = Callable[[Client, Select, Words], Awaitable[Figures]]

TOKENS_OUT = 64


@dataclass(frozen=True)
class Generate:
    clients: int
    requests: int
    adapters: int = 0  # taken in turn; 0 is the bare model
    tokens_in: int = 128
    fields: Body = field(default_factory=dict)  # more of each request

    def bodies(self, select: Select, words: Words) -> list[Body]:
        choices = [index % self.adapters if self.adapters else None for index in range(self.requests)]
        fields = (self.fields | select(choice) for choice in choices)
        return [completion(words.passage(self.tokens_in), TOKENS_OUT, **each) for each in fields]

    async def warm_up(self, client: Client, select: Select, words: Words) -> None:
        await client.stream(completion(words.tokens(16), 4, **select(None)))

    async def __call__(self, client: Client, select: Select, words: Words) -> Figures:
        streams, seconds = await closed_loop(client.stream, self.bodies(select, words), self.clients)
        pauses = [pause for stream in streams for pause in stream.pauses]
        per_token = [sum(stream.pauses) / (stream.tokens - 1) for stream in streams]
        if "n" in self.fields:  # llama-server's usage is that of one choice
            return {"tokens/s": self.requests * self.fields["n"] * TOKENS_OUT / seconds}
        return {
            "tokens/s": sum(stream.tokens for stream in streams) / seconds,
            "first token, ms": 1000 * float(np.median([stream.first_token for stream in streams])),
            "per token, ms": 1000 * float(np.median(per_token)),
            "tokens in a chunk": sum(stream.tokens for stream in streams) / (len(pauses) + len(streams)),
            "between chunks p50, ms": 1000 * float(np.percentile(pauses, 50)),
            "between chunks p99, ms": 1000 * float(np.percentile(pauses, 99)),
        }


@dataclass(frozen=True)
class Converse:
    """One client's chat, in which each turn has 64 new tokens and gets 32."""

    turns: int
    tools: int = 0

    async def warm_up(self, client: Client, select: Select, words: Words) -> None:
        await client.stream(completion(words.tokens(16), 4, **select(None)))

    async def __call__(self, client: Client, select: Select, words: Words) -> Figures:
        tools = {"tools": [_tool(index, words) for index in range(self.tools)]} if self.tools else {}
        messages: list[Body] = []
        began = time.perf_counter()
        for _ in range(self.turns):
            messages.append({"role": "user", "content": words.prose(64)})
            stream = await client.stream(completion(messages, 32, **tools | select(None)))
            messages.append({"role": "assistant", "content": stream.text})
        return {"tokens/s": 32 * self.turns / (time.perf_counter() - began)}


def _tool(index: int, words: Words) -> Body:
    properties = {"query": {"type": "string", "description": words.prose(8)}}
    parameters = {"type": "object", "properties": properties, "required": ["query"]}
    function = {"name": f"tool_{index}", "description": words.prose(16), "parameters": parameters}
    return {"type": "function", "function": function}


@dataclass(frozen=True)
class Embed:
    clients: int
    requests: int
    texts: int  # in a request

    def bodies(self, select: Select, words: Words) -> list[Body]:
        inputs = ([words.text(3, 198) for _ in range(self.texts)] for _ in range(self.requests))
        return [{"input": texts} | select(None) for texts in inputs]  # 5 to 200 tokens with [CLS] and [SEP]

    async def warm_up(self, client: Client, select: Select, words: Words) -> None:
        await client.embed({"input": words.text(100, 100)} | select(None))

    async def __call__(self, client: Client, select: Select, words: Words) -> Figures:
        counts, seconds = await closed_loop(client.embed, self.bodies(select, words), self.clients)
        return {"texts/s": sum(counts) / seconds}
