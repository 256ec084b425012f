"""How callers share what takes no model's slot."""

import asyncio
import time
from contextvars import ContextVar
from unittest.mock import AsyncMock, Mock

import pytest

from app.deployments import registry_client
from app.deployments.registry_client import RegistryConnection
from app.errors import ModelUnavailable, Overloaded
from app.gateway import turns
from app.registry.catalog import TeamKey
from app.registry.keys import ADMIN, Caller


def team(name):
    return Caller(name, TeamKey(name, name, "", 0))


def test_a_flood_at_the_registry_delays_neither_the_admin_nor_the_server_and_keys_rotate():
    async def run():
        started, is_free = [], asyncio.Event()

        async def remote(store, method, name):
            started.append(name)
            if name not in ("admin", "server"):
                await is_free.wait()

        async def call(caller, name):
            callers.set(caller)
            await registry.storage.uploads.discard(name)

        callers, storage = ContextVar("caller"), Mock(call=Mock(remote=remote))
        registry = RegistryConnection(Mock(call=Mock(remote=AsyncMock(return_value=storage))), callers.get)
        names = [name for name in "abcd" for _ in range(100)] + ["late"]
        flood = asyncio.gather(*(call(team(name), name) for name in names))
        await asyncio.gather(call(Caller(ADMIN), "admin"), call(None, "server"))
        assert len(started) == 18
        is_free.set()
        await flood
        assert started.index("late") == 18

    asyncio.run(run())


def test_a_callers_queue_has_an_end_and_cancelled_waits_leave_nothing(monkeypatch):
    monkeypatch.setattr(turns, "MAX_WAITING", 2)

    async def run():
        async def hold():
            async with shared.take("a"):
                await asyncio.Future()

        shared = turns.Turns(1)
        tasks = [asyncio.create_task(hold()) for _ in range(3)]
        await asyncio.sleep(0)
        assert shared.waiting == 2
        with pytest.raises(Overloaded):
            await hold()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        async with shared.take("a"):
            assert shared.waiting == 0

    asyncio.run(run())


def test_only_the_caller_that_is_over_its_share_is_slowed_and_not_for_long(monkeypatch):
    monkeypatch.setattr(turns, "asyncio", Mock(sleep=(sleep := AsyncMock())))
    monkeypatch.setattr(turns, "time", Mock(monotonic=lambda: 100))
    pacer = turns.Pacer()
    for caller, seconds in {"light": 1, "heavy": 3, "flood": 1000}.items():
        pacer.charge(caller, seconds)
        asyncio.run(pacer.wait(caller))
    assert [call.args for call in sleep.call_args_list] == [(1,), (5,)]


def test_a_poll_times_out_for_a_silent_registry_and_not_for_a_busy_ingress(monkeypatch):
    async def busy():
        for _ in range(10):
            time.sleep(0.02)
            await asyncio.sleep(0)
        return "answer"

    monkeypatch.setattr(registry_client, "POLL_TIMEOUT_S", 0.01)

    def poll(answer):
        registry = RegistryConnection(Mock(call=Mock(remote=lambda *_: answer())))
        return asyncio.run(registry.controller.snapshot("ingress", None, {}))

    assert poll(busy) == "answer"
    with pytest.raises(ModelUnavailable):
        poll(asyncio.Future)
