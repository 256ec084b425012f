"""The console's admin pages and every example of `/docs`, on a server that has each kind of local model."""

import pytest

from tests.console.browser import chromium, enter_key, run_example, watched_page
from tests.servers import MINILM, serve_file, start_server

pytestmark = pytest.mark.slow

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EXAMPLES = "text,label\nred cat,pet\nbig dog,pet\ngoods train,rail\nbranch line,rail\n"


@pytest.fixture(scope="module")
def live(tiny, tmp_path_factory):
    (base, adapters), home = tiny, tmp_path_factory.mktemp("home")
    (home / "examples.csv").write_text(EXAMPLES)
    router = {"kind": "router", "source": MINILM, "examples": str(home / "examples.csv"), "min_confidence": 0}
    models = {
        "chat": {"kind": "generator", "source": base, "kv_cache_gb": 0.1, "adapters": {"a": adapters[0]}},
        "auto": router | {"routes": {"pet": "a"}, "default": "chat"},
        "embed": {"kind": "embedder", "source": MINILM},
        "rank": {"kind": "reranker", "source": RERANKER},
    }
    config = serve_file({name: model | {"threads": 1} for name, model in models.items()})
    with start_server(config, api_key="secret", ROUNDHOUSE_ADMIN_KEY="admin") as server:
        server.http.headers["Authorization"] = "Bearer admin"
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def test_every_example_of_the_docs_runs_unedited(live, browser):
    """It is the last test, because its last example unloads a model."""
    paths = live.http.get("/openapi.json").json()["paths"]
    operations = [(method, path) for path in paths for method in paths[path]]
    operations.sort(key=lambda operation: operation[1] in ("/v1/load_model", "/v1/unload_model"))

    with watched_page(browser, f"{live.url}/docs") as page:
        enter_key(page, "admin")
        shown = {operation: run_example(page, *operation) for operation in operations}

    assert len(shown) > 30
    assert {operation: body for operation, (status, body) in shown.items() if status != "200"} == {}
