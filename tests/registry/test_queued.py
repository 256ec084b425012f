"""Requests that wait for a replica while their version is replaced and pruned."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.sources.pushed import fetch_pushed
from tests.registry.test_versions import push
from tests.servers import eventually


@pytest.mark.parametrize(("model", "status"), [("sql", 200), ("prod", 200), ("auto", 200), ("sql@2", 404)])
def test_a_waiting_request_gets_the_version_that_replaced_its_own(admin, model, status):
    def point_at(version):
        admin.put("/v1/aliases/prod", json={"targets": {version: 1}}).raise_for_status()
        admin.patch("/v1/routers/auto", json={"default": version}).raise_for_status()

    first, _ = (push(admin, value).json()["versions"][0]["digest"] for value in (1, 2))
    point_at("sql@2")
    waiting, has_slot, generate = [], asyncio.Event(), admin.backend.generate

    async def generate_later(request, on_release):
        waiting.append(request)
        await has_slot.wait()
        fetch_pushed(request.target.adapter.source)
        async for event in generate(request, on_release):
            yield event

    admin.backend.generate = generate_later
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(admin.post, "/v1/completions", json={"model": model, "prompt": "Hi"})
        eventually(lambda: waiting, pause=0.01)
        point_at("sql@1")
        admin.post("/v1/adapters/sql/rollback")
        admin.post("/v1/adapters/sql/prune", json={"versions": [2]})
        admin.portal.call(has_slot.set)
    assert reply.result().status_code == status, reply.result().text
    assert (waiting[-1].target.adapter.digest == first) == (status == 200)
