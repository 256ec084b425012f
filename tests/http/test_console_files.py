import asyncio

import pytest

from app.http.console.examples import EXAMPLES
from app.registry.catalog import TeamKey
from app.registry.keys import key_digest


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


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("<script>alert(1)</script>", "<p>&lt;script&gt;alert(1)&lt;/script&gt;</p>"),
        ("[a](javascript:alert(1))", "<p>[a](javascript:alert(1))</p>"),
        ("```x onclick=y\na < b\n```", "<pre><small>x onclick=y</small><code>a &lt; b\n</code></pre>"),
        ("3. `c`", '<ol>\n<li value="3"><code>c</code></li>\n</ol>'),
    ],
)
def test_markdown_becomes_html_without_active_content(client, text, html):
    assert client.post("/console/markdown", json={"text": text}).json()["html"].strip() == html


def test_markdown_links_only_to_other_sites_and_loads_nothing(client):
    text = "![a](https://example.com/a) [b](/v1/models) [c](data:image/png;base64,AA)\n\n|d|\n|-:|\n|e|"
    html = client.post("/console/markdown", json={"text": text}).json()["html"]

    assert (html.count("href"), html.count('rel="noopener noreferrer"')) == (1, 1)
    assert "<td>e</td>" in html and "<img" not in html


def test_markdown_needs_the_key_and_has_a_limit(connect):
    assert connect("secret").post("/console/markdown", json={"text": "a"}).status_code == 401
    assert connect().post("/console/markdown", json={"text": "a" * 32_001}).status_code == 400


def test_every_operation_that_needs_input_has_an_example_with_this_servers_names(client):
    paths = client.get("/openapi.json").json()["paths"]
    operations = {f"{method.upper()} {path}": each for path in paths for method, each in paths[path].items()}

    def needs_input(operation):
        return "requestBody" in operation or any(each["required"] for each in operation.get("parameters", []))

    assert (
        {name for name, each in operations.items() if needs_input(each)} <= EXAMPLES.keys() <= {*operations}
    )
    assert (
        operations["POST /v1/rerank"]["requestBody"]["content"]["application/json"]["example"]["model"]
        == "rank"
    )


def test_an_operation_without_a_model_to_run_on_says_so(connect):
    client = connect()
    del client.app.state.gateway.config.models["rank"]

    operation = client.get("/openapi.json").json()["paths"]["/v1/rerank"]["post"]
    assert "This server has no reranker, so there is no example." in operation["description"]


def test_the_examples_name_only_the_models_of_the_callers_key(client):
    key = TeamKey("search", key_digest(b"secret"), "cret", 0, models=("sql",))
    client.app.state.gateway.view.catalog.keys[key.digest] = key

    paths = client.get("/openapi.json", headers={"X-Api-Key": "secret"}).json()["paths"]
    assert (
        paths["/v1/completions"]["post"]["requestBody"]["content"]["application/json"]["example"]["model"]
        == "sql"
    )
    assert paths["/v1/embeddings"]["post"]["x-unavailable"]
