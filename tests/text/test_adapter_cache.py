import asyncio
import random
import time
from contextlib import AsyncExitStack

import pytest

from app.errors import LoadError
from app.lora.cache import AdapterCache, LoadResult
from app.messages import AdapterFiles


class Loader:
    """An adapter's digest gives its size, and its model is that digest."""

    def __init__(self):
        self.loaded = []

    def cache(self, max_bytes):
        return AdapterCache(self.load, lambda files: len(files.digest), max_bytes)

    def load(self, files):
        self.loaded.append(files.digest)
        if files.digest == "!" or files.source == "damaged":
            raise LoadError("damaged")
        return LoadResult(files.digest, len(files.digest))


def use(cache, digest):
    return cache.use(AdapterFiles("base", "somewhere", None, digest))


async def touch(cache, digest):
    async with use(cache, digest) as model:
        return model


def test_the_least_recently_used_goes_first():
    cache = (loader := Loader()).cache(max_bytes=2)
    for digest in "abacab":
        assert asyncio.run(touch(cache, digest)) == digest
    assert loader.loaded == list("abcb")


def test_when_all_are_in_use_a_request_waits_its_turn_and_is_not_overtaken():
    async def run():
        cache = (loader := Loader()).cache(max_bytes=1)
        async with AsyncExitStack() as holding:
            await holding.enter_async_context(use(cache, "a"))
            first = asyncio.create_task(touch(cache, "b"))
            await asyncio.sleep(0.1)
            second = asyncio.create_task(touch(cache, "a"))
            await asyncio.sleep(0.05)
            assert (first.done(), second.done(), loader.loaded) == (False, False, ["a"])
        assert [await first, await second, loader.loaded] == ["b", "a", list("aba")]

    asyncio.run(run())


def test_a_healthy_adapter_does_not_get_the_error_of_a_damaged_one_with_equal_content():
    async def ask(source):
        async with cache.use(AdapterFiles("base", source, None, "same")) as model:
            return model

    async def run():
        return await asyncio.gather(ask("damaged"), ask("healthy"), return_exceptions=True)

    cache = AdapterCache(lambda files: time.sleep(0.05) or Loader().load(files), lambda _: 1, max_bytes=9)
    assert asyncio.run(run())[1] == "same"


def test_one_that_is_larger_than_the_budget_is_refused():
    cache = (loader := Loader()).cache(max_bytes=2)
    for _ in range(2):
        with pytest.raises(LoadError, match="adapter_cache_gb"):
            asyncio.run(touch(cache, "big"))
    assert loader.loaded == ["big"]
    assert (cache.nbytes, cache.states()["big"].phase) == (0, "failed")


@pytest.mark.parametrize("seed", range(10))
def test_the_budget_holds_and_nothing_leaks_whoever_fails_or_leaves(seed):
    rng, cache = random.Random(seed), Loader().cache(max_bytes=4)

    async def client(digest):
        async with use(cache, digest) as model:
            for _ in range(rng.randrange(5)):
                assert (model, cache.states()[digest].phase) == (digest, "loaded")
                assert cache.nbytes <= 4
                await asyncio.sleep(0)

    async def run():
        tasks = []
        for _ in range(100):
            tasks.append(asyncio.create_task(client(rng.choice(["a", "b", "cc", "dd", "eee", "!"]))))
            await asyncio.sleep(0)
            if rng.random() < 0.3:
                rng.choice(tasks).cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert {type(outcome) for outcome in outcomes} <= {type(None), LoadError, asyncio.CancelledError}
        assert await asyncio.wait_for(touch(cache, "full"), 10) == "full"

    asyncio.run(run())
