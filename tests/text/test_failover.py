"""Real generators behind the ingress's failover, with replicas that are lost at chosen tokens."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from unittest.mock import AsyncMock, Mock

import pytest

from app.engine import async_engine as generator_module
from app.errors import ModelUnavailable, ReplicaLost
from app.gateway.retry import RetryPolicy, generate_with_retry
from app.messages import ChatPrompt, Constraint, SamplingParams, Target, ToolChoice
from app.metrics import Meter
from tests.text.asking import Answer, request
from tests.text.templates import TOOLS

HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = SamplingParams(seed=3, frequency_penalty=0.5)


class Flaky:
    """Each call is lost after the next count of events, and the last generator serves all further calls."""

    def __init__(self, generators, lives):
        self.generators, self.lives, self.calls = generators, iter(lives), 0

    async def generate(self, request):
        generator, life = self.generators[min(self.calls, len(self.generators) - 1)], next(self.lives, -1)
        self.calls += 1
        async with aclosing(generator.generate(request)) as events:
            async for event in events:
                if not life:
                    raise ReplicaLost("lost")
                life -= 1
                yield event


def through(backend, asked, timeout=None):
    view = Mock(deployment_of=lambda name: "base", with_weights=lambda target, check_fingerprint: target)
    retry = RetryPolicy(asked.target, {"base": backend}, view, AsyncMock(), Meter())
    admission = Mock(max_queue_wait_s=timeout, missing_layers_note=str)

    async def run():
        return [event async for event in generate_with_retry(asked, retry, admission)]

    _, *deltas = asyncio.run(run())
    choices = [[delta for delta in deltas if delta.choice == index] for index in range(asked.n)]
    return [(Answer.of(0, own), [p.token for d in own for p in d.logprobs]) for own in choices]


@pytest.fixture(autouse=True)
def a_delta_for_each_token(monkeypatch):
    monkeypatch.setattr(generator_module, "MIN_STREAM_INTERVAL_S", 0)
    monkeypatch.setattr(generator_module, "DELTAS_PER_SECOND", 1e9)


def test_nothing_is_lost_or_repeated(start):
    generator = start()
    text = through(Flaky([generator], []), request("a", sampling=SEEDED))[0][0].text
    thinking = ChatPrompt(HELLO, {"enable_thinking": True})
    for asked in [
        request("a", sampling=SEEDED, stop=(text[90:120],)),
        request("b", sampling=SEEDED, n=3, echo=True, logprobs=1, max_tokens=9),
        request(
            "a",
            ChatPrompt(HELLO, tools=TOOLS),
            SEEDED,
            90,
            tool_choice=ToolChoice("required", parallel=False),
        ),
        request("b", thinking, SEEDED, constraint=Constraint("regex", "[😀-😏]{9}", "p"), thinking_budget=4),
    ]:
        wanted = through(Flaky([generator], []), asked)
        for lives in ([0], [1], [2], [3], [8, 8, 8]):
            flaky = Flaky([generator], lives)
            assert through(flaky, asked) == wanted
            assert flaky.calls > 1


def test_a_request_that_kills_replicas_is_given_up_after_the_second(start):
    flaky = Flaky([start()], [5, 2, 3, 2])
    with pytest.raises(ReplicaLost):
        through(flaky, request())
    assert flaky.calls == 2


def test_a_stream_never_resumes_on_other_weights(start, folder):
    flaky = Flaky([start(), start(adapters={"a": folder / "b"})], [5])
    with pytest.raises(ModelUnavailable, match="same weights"):
        through(flaky, replace(request(), target=Target("a")))


def test_a_replacement_is_awaited_only_so_long(start):
    class Absent:
        async def generate(self, request):
            yield await asyncio.Future()

    with pytest.raises(ModelUnavailable, match="max_queue_wait_s"):
        through(Flaky([start(), Absent()], [5]), request(), timeout=0.05)
