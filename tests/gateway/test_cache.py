import asyncio

import pytest

from app.gateway.cache import SingleFlightCache


@pytest.mark.parametrize(("leaving", "finished"), [(2, True), (3, False)])
def test_a_shared_computation_is_dropped_only_with_its_last_caller(leaving, finished):
    log = []

    async def compute():
        log.append("began")
        await asyncio.sleep(0.02)
        log.append("finished")
        return 7

    async def run():
        cache = SingleFlightCache(size=1)
        callers = [asyncio.create_task(cache.get("key", compute, bool)) for _ in range(3)]
        await asyncio.sleep(0.001)
        for caller in callers[:leaving]:
            caller.cancel()
        await asyncio.sleep(0.1)
        return [await caller for caller in callers[leaving:]]

    assert asyncio.run(run()) == [7] * finished
    assert log == ["began"] + ["finished"] * finished


def test_the_least_recently_used_result_is_forgotten():
    cache, computed = SingleFlightCache(size=2), []

    async def compute(key):
        computed.append(key)
        return key

    for key in "abacab":
        assert asyncio.run(cache.get(key, lambda key=key: compute(key), bool)) == key
    assert computed == list("abcb")
