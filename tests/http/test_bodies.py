"""The limits on reading and parsing request bodies."""

import asyncio
import json
import random

import pytest
from fastapi.testclient import TestClient

from app.http import bodies
from app.http.application import create_app
from app.http.guard import GuardMiddleware
from app.protocol.json_counter import JsonCounter
from app.registry.keys import ApiKeys
from tests.http.conftest import make_gateway

MIB = b" " * 2**20


def random_json(draw, depth=0):
    """A value with no empty container, and its number of values and of keys and containers."""
    text = "".join(draw.choices('\\",:[{a\n', k=draw.randrange(6)))
    if depth == 3 or draw.random() < 0.3:
        return draw.choice([text, 1, None]), 0, 0
    items, values, keys = zip(
        *(random_json(draw, depth + 1) for _ in range(draw.randrange(1, 4))), strict=True
    )
    if draw.random() < 0.5:
        return list(items), sum(values) + len(items), sum(keys) + 1
    return (
        {f"{n}{text}": item for n, item in enumerate(items)},
        sum(values) + len(items),
        sum(keys) + 1 + len(items),
    )


def test_values_are_counted_however_the_text_is_cut():
    draw = random.Random(0)
    for _ in range(300):
        value, *expected = random_json(draw)
        text, counter, size = json.dumps(value).encode(), JsonCounter(), draw.randrange(1, 9)
        for start in range(0, len(text), size):
            counter.add(text[start : start + size])
        assert [counter.values, counter.keys_and_containers] == expected


def test_commas_in_text_do_not_count(client):
    assert client.post("/v1/embeddings", json={"model": "embed", "input": ",{:" * 2**21}).status_code == 200


def test_a_huge_prompt_never_reaches_a_replica(client, backend):
    for route in ("/v1/completions", "/tokenize"):
        reply = client.post(route, json={"model": "chat", "prompt": "a" * (2**21 + 1)})
        assert (reply.json()["error"]["code"], backend.requests) == ("context_length_exceeded", [])


@pytest.mark.parametrize(("keys", "status"), [(300_000, 413), (2000, 400), (500, 200)])
def test_unknown_keys_that_are_null_are_limited(chat, keys, status):
    assert chat(**{f"k{number}": None for number in range(keys)}).status_code == status


def test_the_values_in_earlier_calls_arguments_count(client):
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"x": [0] * 60_000})}}
    messages = [{"role": "assistant", "tool_calls": [call] * 2}]
    body = json.dumps({"model": "chat", "messages": messages}).replace("0, ", "0\\u002c")
    reply = client.post("/v1/chat/completions", content=body, headers={"Content-Type": "application/json"})
    assert (reply.status_code, "100,000 JSON values" in reply.text) == (400, True)


@pytest.mark.parametrize(
    ("host", "path", "status"),
    [
        ("localhost:8000", "/status", 200),
        ("[::1]:8000", "/status", 200),
        ("API.Example.com.", "/status", 200),
        ("example.com.evil.test", "/status", 400),
        ("evil.test", "/", 400),
        ("10.0.0.7:8000", "/health", 200),
    ],
)
def test_only_the_allowed_hosts_are_answered(host, path, status):
    gateway = make_gateway(None, allowed_hosts=["http://localhost:8000", "::1", "*.example.com"])
    reply = TestClient(create_app(gateway, None)).get(path, headers={"Host": host})
    assert (reply.status_code, "allowed_hosts" in reply.text) == (status, status == 400)


class Upload:
    """A request to the guard, whose body the test sends."""

    def __init__(self, guard, path="/classify"):
        self.pieces, self.sent = asyncio.Queue(), asyncio.Queue()
        self.task = asyncio.create_task(
            guard({"type": "http", "path": path, "headers": []}, self.pieces.get, self.sent.put)
        )

    async def send(self, mib, more=True):
        for index in range(mib):
            self.pieces.put_nowait(
                {"type": "http.request", "body": MIB, "more_body": more or index < mib - 1}
            )
        while not self.pieces.empty() and not self.task.done():
            await asyncio.sleep(0)

    async def status(self):
        return (await asyncio.wait_for(self.sent.get(), 30))["status"]


async def answer(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})


def test_an_open_route_reads_no_body():
    async def run():
        upload = Upload(GuardMiddleware(answer, ApiKeys("key"), 64), "/health")
        await upload.send(1)
        return await upload.status(), upload.pieces.qsize()

    assert asyncio.run(run()) == (200, 1)


def test_a_body_that_stalls_is_a_408(monkeypatch):
    monkeypatch.setattr(bodies, "CLIENT_TIMEOUT_S", 0.05)

    async def run():
        return await Upload(GuardMiddleware(answer, ApiKeys(), 64)).status()

    assert asyncio.run(run()) == 408


def test_the_largest_unfinished_body_makes_room_for_others(monkeypatch):
    monkeypatch.setattr(bodies, "BODIES_IN_MEMORY", 10 / 64)

    async def run():
        guard = GuardMiddleware(answer, ApiKeys(), 64)
        large, medium, ordinary = Upload(guard), Upload(guard), Upload(guard)
        await large.send(6)
        await medium.send(3)
        await ordinary.send(2, more=False)
        await medium.send(4, more=False)
        return [await each.status() for each in (large, medium, ordinary)]

    assert asyncio.run(run()) == [429, 200, 200]
