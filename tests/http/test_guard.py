import asyncio

import pytest

from app.http.guard import GuardMiddleware
from app.registry.keys import ApiKeys


@pytest.mark.parametrize(
    ("path", "authorization", "status"),
    [
        ("/v1/models", "", 401),
        ("/v1/models", "Bearer wrong", 401),
        ("/v1/models", "Bearer sécret", 401),
        ("/v1/models", "Basic secret", 401),
        ("/v1/models", "Basic sécret", 401),
        ("/v1/models", "Basic c2VjcmV0Og==", 401),  # secret:
        ("/v1/models", "Basic bWU6c2VjcmV0", 200),  # me:secret
        ("/status", "", 401),
        ("/v1/models", "bearer secret", 200),
        ("/health", "", 200),
        ("/ready", "", 200),
        ("/openapi.json", "", 401),
        ("/metrics", "", 401),
    ],
)
def test_a_key_guards_all_data(connect, path, authorization, status):
    response = connect("secret").get(path, headers={"Authorization": authorization.encode()})

    assert response.status_code == status
    assert ("invalid_api_key" in response.text) == (status == 401)


@pytest.mark.parametrize(("key", "status"), [("secret", 200), ("wrong", 401)])
def test_the_key_may_come_in_anthropics_header(connect, key, status):
    assert connect("secret").get("/v1/models", headers={"x-api-key": key}).status_code == status


@pytest.mark.parametrize("declared", [True, False])
def test_a_body_over_the_limit_is_refused(connect, declared):
    body = b" " * (2**20 + 1)
    response = connect(max_request_mib=1).post("/classify", content=body if declared else iter([body]))
    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "must be a JSON object"),
        (b"{", "must be a JSON object"),
        (b"[]", "must be a JSON object"),
        (b'"\xff"', "parsing the body"),
        (rb'{"model": "chat", "prompt": "\ud83d"}', "'prompt' holds a lone surrogate"),
        (rb'{"model": "chat", "prompt": "a", "stop": ["\udc00"]}', "'stop' holds a lone surrogate"),
        (rb'{"model": "chat", "prompt": "a", "\ud83d": 1}', "lone surrogate"),
        (b'{"model": "chat", "prompt": "a", "temperature": NaN}', "finite"),
    ],
)
def test_a_malformed_body_is_a_400_with_the_cause(client, body, cause):
    response = client.post("/v1/completions", content=body, headers={"Content-Type": "application/json"})

    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_unknown_routes_and_our_own_faults_have_openais_shape_too(client, chat, backend):
    backend.events = [KeyError("private detail")]
    fault = chat()

    assert client.get("/v2/models").json()["error"]["message"] == "Not Found"
    assert (fault.status_code, fault.json()["error"]["code"]) == (500, "internal_error")
    assert "private detail" not in fault.text


@pytest.mark.parametrize(("disconnects", "cancels"), [(True, 0), (False, 1), (True, 1), (False, 3)])
def test_an_abandoned_request_is_cancelled_once_and_its_last_failure_is_not_lost(disconnects, cancels):
    async def run():
        began, inbox = asyncio.Event(), asyncio.Queue()

        async def route(scope, receive, send):
            try:
                began.set()
                await asyncio.Future()
            finally:
                for _ in range(20):
                    await asyncio.sleep(0)
                raise KeyError("at the end of tidying up")

        inbox.put_nowait({"type": "http.request", "body": b""})
        scope = {"type": "http", "path": "/", "headers": []}
        call = asyncio.create_task(GuardMiddleware(route, ApiKeys(), max_mib=1)(scope, inbox.get, None))
        await began.wait()
        if disconnects:
            inbox.put_nowait({"type": "http.disconnect"})
        for _ in range(cancels):
            for _ in range(4):
                await asyncio.sleep(0)
            call.cancel()
        await call

    with pytest.raises(KeyError, match="tidying up"):
        asyncio.run(run())
