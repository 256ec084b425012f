"""A remote model against a server that misbehaves. tests/e2e has a real one."""

import asyncio
import json
from dataclasses import replace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Upstream
from fastapi import Request

from app.config import RemoteConfig
from app.errors import InvalidRequest, LoadError, RemoteError
from app.http.errors import error_response
from app.messages import ChatPrompt, Constraint, GenerateRequest, SamplingParams, Target, Tool
from app.remote.bodies import translate
from app.remote.model import RemoteModel

CHAT = ChatPrompt([{"role": "user", "content": "Hi"}], {"enable_thinking": True})
HELLO = b'data: {"choices": [{"delta": {"content": "Hel"}}]}\n\n'


def ask(status, content, pause=0, headers=(), **options):
    async def handle(request):
        response = web.StreamResponse(status=status, headers={"Location": "/elsewhere", "Retry-After": "7"})
        response.headers.update(headers)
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
                return [
                    event async for event in model.generate(GenerateRequest(Target("far"), CHAT, **options))
                ]
            finally:
                await model.close()

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("status", "content", "pause", "wanted", "message"),
    [
        (401, json.dumps({"error": {"message": "sk-1 is wrong"}}).encode(), 0, 502, r"\[its key\] is wrong"),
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


def test_steering_is_forwarded_and_its_server_must_confirm_it(monkeypatch):
    monkeypatch.setenv("KEY", "sk-1")
    whole, header = HELLO + b'data: {"choices": [{"finish_reason": "stop"}]}\n\n', "long;hash=1;scale=2.0"
    assert ask(200, whole, headers={"X-Steering": header}, steering={"long": 2})[0].steering == header
    assert ask(200, whole, steering={"long": 0})[0].steering == ""
    with pytest.raises(InvalidRequest, match="does not steer"):
        ask(200, whole, steering={"long": 2})

    request = GenerateRequest(Target("far"), CHAT, steering={"long": 2})
    assert translate(request, RemoteConfig(base_url="http://far", model="m"))[1]["steering"] == {"long": 2}
    with pytest.raises(InvalidRequest, match="takes no 'steering'"):
        translate(request, RemoteConfig(base_url="http://far", model="m", dialect="openai"))


def test_its_retry_after_is_passed_on(monkeypatch):
    monkeypatch.setenv("KEY", "sk-1")
    with pytest.raises(RemoteError) as caught:
        ask(429, b"Slow down")
    response = asyncio.run(error_response(Request({"type": "http", "path": "/"}), caught.value))
    assert (response.status_code, response.headers["Retry-After"]) == (429, "7")


def test_it_is_reached_through_the_proxy_of_the_environment(monkeypatch):
    async def proxy(request):
        return web.Response(status=418, text=f"Proxied to {request.host}")

    async def run():
        app = web.Application()
        app.router.add_post("/v1/chat/completions", proxy)
        async with Upstream(app, host="127.0.0.1") as server:
            monkeypatch.setenv("http_proxy", str(server.make_url("")))
            monkeypatch.setenv("no_proxy", "")
            model = RemoteModel("far", RemoteConfig(base_url="http://127.0.0.2:9/v1", model="m"))
            with pytest.raises(RemoteError, match=r"Proxied to 127\.0\.0\.2"):
                await anext(
                    event async for event in model.generate(GenerateRequest(Target("far"), CHAT)) if not event
                )
            await model.close()

    asyncio.run(run())


@pytest.mark.parametrize("effort", ["none", "xhigh"])
@pytest.mark.parametrize("strict", [False, True])
def test_effort_and_strictness_are_sent_as_asked(effort, strict):
    chat = replace(CHAT, reasoning_effort=effort, tools=(Tool("f", strict=strict),))
    request = GenerateRequest(Target("far"), chat, constraint=Constraint("json", {"const": 1}, "p", strict))
    _, body = translate(request, RemoteConfig(base_url="http://127.0.0.1/v1", model="m", dialect="openai"))
    assert body["reasoning_effort"] == effort
    assert (
        body["response_format"]["json_schema"]["strict"]
        == body["tools"][0]["function"].get("strict", False)
        == strict
    )


def test_vllm_gets_its_parameters_and_earlier_reasoning_under_both_names():
    chat = ChatPrompt([{"role": "assistant", "content": "", "reasoning_content": "Hm."}])
    request = GenerateRequest(Target("far"), chat, min_tokens=2, skip_special_tokens=False)
    _, body = translate(request, RemoteConfig(base_url="http://127.0.0.1/v1", model="m"))
    assert body["messages"][0].items() >= {"reasoning": "Hm.", "reasoning_content": "Hm."}.items()
    assert (body["min_tokens"], body["skip_special_tokens"], "priority" in body) == (2, False, False)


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


def test_a_clients_cache_salt_never_leaves_the_server():
    def body(salt, dialect):
        config = RemoteConfig(base_url="http://127.0.0.1/v1", model="m", dialect=dialect)
        return translate(GenerateRequest(Target("far"), CHAT, cache_salt=salt, priority=1), config)[1]

    assert not body("secret", "openai").keys() & {"cache_salt", "priority"}
    assert "secret" not in json.dumps(body("secret", "vllm"))
    assert body("secret", "vllm") == body("secret", "vllm") != body("other", "vllm")
    assert "cache_salt" not in body(None, "vllm")


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"bad_words": ("a",)}, "bad_words"),
        ({"ignore_eos": True}, "ignore_eos"),
        ({"constraint": Constraint("grammar", 'root ::= "a"', "grammar")}, "grammar"),
        ({"prompt": replace(CHAT, continue_final_message=True)}, "continue_final_message"),
    ],
)
def test_what_openais_dialect_lacks_is_refused(options, name):
    config = RemoteConfig(base_url="http://127.0.0.1/v1", model="m", dialect="openai")
    with pytest.raises(InvalidRequest, match=f"takes no '{name}'"):
        translate(replace(GenerateRequest(Target("far"), CHAT), **options), config)


def test_old_turns_are_dropped_until_its_server_takes_the_chat():
    rules, sent = {"role": "system", "content": "Be brief."}, []
    turns = [{"role": ("user", "assistant")[n % 2], "content": str(n)} for n in range(41)]

    async def handle(request):
        sent.append((await request.json())["messages"])
        if len(sent[-1]) > 8:
            return web.json_response({"error": {"code": "context_length_exceeded"}}, status=400)
        return web.Response(body=b'data: {"choices": [{"finish_reason": "stop"}]}\n\n')

    async def run(drops_old_turns):
        app = web.Application()
        app.router.add_post("/v1/chat/completions", handle)
        async with Upstream(app, host="127.0.0.1") as server:
            model = RemoteModel("far", RemoteConfig(base_url=str(server.make_url("/v1")), model="m"))
            request = GenerateRequest(
                Target("far"), ChatPrompt([rules, *turns]), drops_old_turns=drops_old_turns
            )
            try:
                return [event async for event in model.generate(request)]
            finally:
                await model.close()

    with pytest.raises(RemoteError):
        asyncio.run(run(False))
    assert (asyncio.run(run(True))[0].truncated, sent[-1]) == (1, [rules, *turns[-7:]])
