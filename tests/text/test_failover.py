"""Real generators behind the ingress's failover, with replicas that are lost at chosen tokens."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from unittest.mock import AsyncMock, Mock

import pytest

from app.config import BackendConfig
from app.errors import ModelUnavailable, ReplicaLost
from app.gateway.queue import RequestQueue, Ticket
from app.gateway.retry import RetryPolicy, Suspects, generate_with_retry
from app.messages import ChatPrompt, Constraint, SamplingParams, Started, Target, ToolChoice
from app.metrics import Meter
from app.registry.state import ModelState
from tests.text.asking import Answer, request
from tests.text.templates import TOOLS

HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = SamplingParams(seed=3, frequency_penalty=0.5)


class Flaky:
    """Each call is lost after the next count of events, and the last generator serves all further calls."""

    def __init__(self, generators, lives):
        self.generators, self.lives, self.calls = generators, iter(lives), 0

    async def generate(self, request, on_release):
        generator, life = self.generators[min(self.calls, len(self.generators) - 1)], next(self.lives, -1)
        self.calls += 1
        async with aclosing(generator.generate(request)) as events:
            async for event in events:
                if not life:
                    raise ReplicaLost("lost")
                life -= 1
                yield event


async def events_of(backend, asked, turn, timeout=None):
    view = Mock(owner_of=lambda name: "base", with_weights=lambda target, check_fingerprint: target)
    view.with_system_prompt = lambda name, prompt: prompt
    retry = RetryPolicy(asked.target, {"base": backend}, view, AsyncMock(), Meter(), {"base": turn})
    config = BackendConfig(source="x", max_queue_wait_s=timeout or 0)
    queue = RequestQueue("base", config, ModelState("ready", 1, 1, 1))
    return [event async for event in generate_with_retry(asked, retry, queue, Ticket())]


def through(backend, asked, timeout=None):
    _, *deltas = asyncio.run(events_of(backend, asked, Suspects(), timeout))
    choices = [[delta for delta in deltas if delta.choice == index] for index in range(asked.n)]
    return [(Answer.of(0, own), [p.token for d in own for p in d.logprobs]) for own in choices]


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


@pytest.mark.parametrize(("lives", "calls"), [([0, 0, 0], 2), ([5, 2, 3, 2], 3)])
def test_a_request_that_kills_replicas_is_given_up_when_it_does_so_alone(start, lives, calls):
    flaky = Flaky([start()], lives)
    with pytest.raises(ReplicaLost):
        through(flaky, request())
    assert flaky.calls == calls


@pytest.mark.parametrize("place", range(4))
def test_a_request_that_crashes_its_replica_fails_alone(start, place):
    class Crashing:
        """A request with the prompt [13] ends every call that is in flight."""

        generator, crashes = start(), 0

        async def generate(self, asked, on_release):
            crashes = self.crashes
            await asyncio.sleep(0.01)
            self.crashes += asked.prompt == [13] and crashes == self.crashes
            async with aclosing(self.generator.generate(asked)) as events:
                async for event in events:
                    if self.crashes != crashes:
                        raise ReplicaLost("lost")
                    yield event

    async def run():
        backend, turn = Crashing(), Suspects()
        requests = [request(prompt=[13 if index == place else 20 + index]) for index in range(4)]
        results = await asyncio.gather(
            *(events_of(backend, each, turn) for each in requests), return_exceptions=True
        )
        return [isinstance(result, ReplicaLost) for result in results], backend.crashes

    assert asyncio.run(run()) == ([index == place for index in range(4)], 2)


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


def test_suspects_share_one_wait_for_a_replacement():
    class Gone:
        waits = 0

        async def generate(self, request, on_release):
            if not request.attempt.number:
                yield Started("abc", 1, 0)
                raise ReplicaLost("lost")
            await asyncio.sleep(0.6)  # far longer than the time between the five losses
            self.waits += 1
            await asyncio.Future()

    async def run():
        backend, suspects = Gone(), Suspects()
        calls = [events_of(backend, request(), suspects, timeout=1) for _ in range(5)]
        return set(map(type, await asyncio.gather(*calls, return_exceptions=True))), backend.waits

    errors, waits = asyncio.run(run())
    assert errors == {ModelUnavailable} and waits <= 1
