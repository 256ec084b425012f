"""The limits on a request's head, on a real uvicorn."""

import asyncio
import socket
import threading
from contextlib import suppress
from unittest.mock import AsyncMock

import pytest
import uvicorn
from ray.serve._private.http_util import parse_disconnect_disabled_header
from starlette.requests import Request
from starlette.responses import PlainTextResponse

from app.deployments import http_server
from tests.servers import eventually


async def length_of_body(scope, receive, send):
    await PlainTextResponse(str(len(await Request(scope, receive).body())))(scope, receive, send)


@pytest.fixture(scope="module")
def address():
    config = uvicorn.Config(
        length_of_body, http=http_server.LimitedHttpProtocol, lifespan="off", log_config=None
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(config)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        eventually(lambda: server.started)
        yield listener.getsockname()
        server.should_exit = True
        thread.join()


def exchange(address, request):
    """All that the server sends until it closes the connection."""
    reply = b""
    with socket.create_connection(address, timeout=30) as connection, suppress(ConnectionError):
        with suppress(ConnectionError):
            connection.sendall(request)
        while piece := connection.recv(2**16):
            reply += piece
    return reply


@pytest.mark.parametrize(
    "head",
    [
        b"GET /" + b"a" * 2**18,
        b"GET / HTTP/1.1\r\nA: " + b"a" * 2**18,
        b"GET / HTTP/1.1\r\n" + b"A: a\r\n" * 2**16,
    ],
    ids=["url", "one", "many"],
)
def test_a_large_head_is_a_431(address, head):
    assert exchange(address, head).startswith(b"HTTP/1.1 431")


def test_a_large_body_and_many_requests_on_one_connection_are_not(address):
    request = (
        b"POST / HTTP/1.1\r\nA: " + b"a" * 30_000 + b"\r\nContent-Length: 1000000\r\n\r\n" + b" " * 10**6
    )
    reply = exchange(address, request * 6 + b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n")
    assert (reply.count(b"200 OK"), reply.count(b"\r\n\r\n1000000")) == (7, 6)


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\nA:"])
def test_a_connection_that_sends_no_request_is_closed(address, monkeypatch, sent):
    monkeypatch.setattr(http_server, "HEAD_TIMEOUT_S", 0.1)
    assert exchange(address, sent).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize(("path", "is_paced"), [("/prefix/v1/files", True), ("/v1/completions", False)])
def test_serve_does_not_read_ahead_of_an_upload(path, is_paced):
    scope = {"method": "POST", "path": path, "headers": []}
    asyncio.run(http_server._in_front_of_serve(AsyncMock())(scope, None, None))
    assert parse_disconnect_disabled_header(dict(scope["headers"])) == is_paced
