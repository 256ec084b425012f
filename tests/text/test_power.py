"""`power_percent` rests the engine between steps, and changes no text."""

import asyncio
import random

import pytest

from app.engine import engine_thread
from app.engine.engine_thread import MIN_REST_S, DutyCycle
from app.kernels.cpu.thread_pool import ThreadPool
from tests.text.asking import NAMES, alone, request, together


@pytest.mark.parametrize("percent", [1, 25, 50, 99, 100])
@pytest.mark.parametrize("longest_step", [0.001, 2])
def test_a_busy_engine_works_for_its_share_of_the_time(percent, longest_step):
    rng, cycle, now, worked = random.Random(0), DutyCycle(percent), 1000.0, 0.0
    for _ in range(2000):
        seconds = rng.uniform(0, longest_step)
        cycle.add_work(now, now := now + seconds)
        worked += seconds
        now += cycle.rest_seconds(now)
    assert worked * 100 / percent == pytest.approx(now - 1000, abs=MIN_REST_S)


def test_idle_time_counts_as_rest_only_for_earlier_work():
    cycle = DutyCycle(25)
    cycle.add_work(0, 1)
    assert (cycle.rest_seconds(1), cycle.rest_seconds(3), cycle.rest_seconds(500)) == (3, 1, 0)
    cycle.add_work(500, 501)
    assert cycle.rest_seconds(501) == 3


@pytest.mark.parametrize("settings", [{}, {"speculation": True}, {"pipeline_stages": 2}], ids=str)
def test_a_limit_changes_neither_the_text_nor_the_fingerprint(start, monkeypatch, settings):
    monkeypatch.setattr(engine_thread, "MIN_REST_S", 0.001)  # these models finish before the usual first rest
    full, limited = start(**settings), start(power_percent=30, **settings)
    requests = [request(name) for name in NAMES]
    assert limited.info.fingerprint == full.info.fingerprint
    assert [a.tokens for a in together(limited, requests)] == [a.tokens for a in together(full, requests)]


def test_a_resting_engine_takes_cancellations_and_a_new_limit(start, monkeypatch):
    generator, rests = start(power_percent=50), []
    expected = alone(generator, request()).tokens
    monkeypatch.setattr(ThreadPool, "rest", lambda pool: rests.append(pool))
    monkeypatch.setattr(DutyCycle, "rest_seconds", lambda cycle, now: 3600 * (cycle.percent < 100))

    async def until(condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.005)

    async def tokens():
        _, *deltas = [event async for event in generator.generate(request())]
        return [token for delta in deltas for token in delta.token_ids]

    async def run():
        kept, cancelled = asyncio.create_task(tokens()), asyncio.create_task(tokens())
        await until(lambda: generator.stats()["waiting"] == 2)
        cancelled.cancel()
        await until(lambda: generator.stats()["waiting"] == 1)
        generator.check_health()
        assert rests and not kept.done()
        generator.set_power(100)
        return await asyncio.wait_for(kept, 60)

    assert asyncio.run(run()) == expected
