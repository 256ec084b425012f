"""A remote model against a server that misbehaves. tests/e2e has a real one."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Upstream

from app.config import RemoteConfig
from app.errors import LoadError, RemoteError
from app.messages import ChatPrompt, GenerateRequest, SamplingParams, Target
from app.remote.bodies import translate
from app.remote.model import RemoteModel

CHAT = ChatPrompt([{"role": "user", "content": "Hi"}], {"enable_thinking": True})
HELLO = b'data: {"choices": [{"delta": {"content": "Hel"}}]}\n\n'


def ask(status, content, pause=0):
    async def handle(request):
        response = web.StreamResponse(status=status, headers={"Location": "/elsewhere"})
        await response.prepare(request)
        await response.write(content)
        await asyncio.sleep(pause)
        return response

    async def run():
        app = web.Application()
        app.router.add_post("/v1/chat/completions", handle)
        async with Upstream(app, host="127.0.0.1") as server:
            url = str(server.make_url("/v1"))
            model = RemoteModel(
                "far", RemoteConfig(base_url=url, model="m", api_key_env="KEY", timeout_s=0.5)
            )
            try:
                return [event async for event in model.generate(GenerateRequest(Target("far"), CHAT))]
            finally:
                await model.close()

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("status", "content", "pause", "wanted", "message"),
    [
        (401, json.dumps({"error": {"message": "sk-1 is wrong"}}).encode(), 0, 401, r"\[its key\] is wrong"),
        (503, b"<h1>Down</h1>", 0, 503, "Down"),
        (307, b"", 0, 502, "said"),
        (200, HELLO, 5, 504, "silent for 0.5 s"),
        (200, HELLO, 0, 502, "before the answer was complete"),
        (200, HELLO + b'data: {"error": {"message": "on fire"}}\n\n', 0, 502, "on fire"),
        (200, b'data: {"choices": [{"finish_reason": "content_filter"}]}\n\n', 0, 400, "content_filter"),
        (200, b"data: [1]\n\n", 0, 502, "does not speak"),
    ],
)
def test_its_failures_are_passed_on(monkeypatch, status, content, pause, wanted, message):
    monkeypatch.setenv("KEY", "sk-1")
    with pytest.raises(RemoteError, match=message) as caught:
        ask(status, content, pause)
    assert caught.value.status == wanted


def test_a_missing_key_fails_the_load():
    with pytest.raises(LoadError, match="NO_SUCH_KEY"):
        RemoteModel("far", RemoteConfig(base_url="http://127.0.0.1/v1", model="m", api_key_env="NO_SUCH_KEY"))


def test_openais_dialect_gets_none_of_vllms_parameters():
    unset = frozenset(vars(SamplingParams())) - {"temperature"}
    request = GenerateRequest(Target("far"), CHAT, SamplingParams(0), 9, unset=unset, thinking_budget=512)
    _, body = translate(request, RemoteConfig(base_url="http://127.0.0.1/v1", model="m", dialect="openai"))
    assert body == {
        "model": "m",
        "messages": CHAT.messages,
        "temperature": 0,
        "max_completion_tokens": 9,
        "reasoning_effort": "low",
        "stream": True,
        "stream_options": {"include_usage": True},
    }
