import asyncio

import pytest


def status_of(app, method, path, root_path=""):
    """Straight to the application, because an HTTP client would tidy the path."""
    scope = {"type": "http", "method": method, "path": path, "root_path": root_path}
    sent = []

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope | {"headers": [], "query_string": b""}, asyncio.Queue().get, send))
    return sent[0]["status"]


@pytest.mark.parametrize(
    ("path", "media_type"),
    [
        ("/", "text/html"),
        ("/docs", "text/html"),
        ("/console/chat/page.js", "text/javascript"),
        ("/console/swagger-ui.css", "text/css"),
        ("/console/icon.svg", "image/svg+xml"),
    ],
)
def test_files_need_no_key_and_carry_a_policy(connect, path, media_type):
    client = connect("secret")
    response = client.get(path)

    assert (response.status_code, response.headers["Content-Type"].split(";")[0]) == (200, media_type)
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert "unsafe" not in response.headers["Content-Security-Policy"]
    assert client.get(path, headers={"If-None-Match": response.headers["ETag"]}).status_code == 304


@pytest.mark.parametrize("prefix", ["", "/llm"])
@pytest.mark.parametrize(
    "path",
    [
        "/console",
        "/console/",
        "/console/../status",
        "/console/%2e%2e/status",
        "/console/../keys.py",
        "/console/main.js/../../status",
        "/console//etc/passwd",
        "/console/main.js\0",
        "/docs/../openapi.json",
        "/docs/oauth2-redirect",
        "//",
        "//status",
        "/v1/models/console/main.js",
        "/v1/models/../../",
    ],
)
def test_no_spelling_of_a_path_opens_more(connect, prefix, path):
    assert status_of(connect("secret").app, "GET", prefix + path, prefix) == 401


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE", "OPTIONS"])
def test_files_are_open_only_for_reading(connect, method):
    assert status_of(connect("secret").app, method, "/") == 401


def test_the_docs_drop_a_trailing_slash_by_a_relative_redirect(client):
    assert client.get("/docs/", follow_redirects=False).headers["Location"] == "../docs"
