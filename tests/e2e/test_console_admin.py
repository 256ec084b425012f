"""The console's admin pages and every example of `/docs`, on a server that has each kind of local model."""

import shutil
import subprocess

import pytest
from playwright.sync_api import expect

from tests.console.browser import (
    card_of,
    choose_upload,
    chromium,
    confirm,
    enter_key,
    press,
    run_example,
    watched_page,
)
from tests.encoders.adapters import save_masked_lm
from tests.servers import BIN, MINILM, serve_file, start_server

pytestmark = pytest.mark.slow

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EXAMPLES = "text,label\n" + "".join(f"{n} cats,pet\n{n} trains,rail\n" for n in range(20))


@pytest.fixture(scope="module")
def home(tiny, tmp_path_factory):
    """A folder with an adapter and a trained router, each also as an archive."""
    home = tmp_path_factory.mktemp("home")
    (home / "examples.csv").write_text(EXAMPLES)
    command = [BIN / "roundhouse", "train-router", home / "examples.csv", "--source", MINILM]
    subprocess.run([*command, "--out", home / "router"], check=True, capture_output=True)
    shutil.copytree(tiny[1][1], home / "adapter")
    for name in ("adapter", "router"):
        shutil.make_archive(home / name, "zip", home / name)
    return home


@pytest.fixture(scope="module")
def live(tiny, home):
    base, adapters = tiny
    router = {"kind": "router", "source": MINILM, "examples": str(home / "examples.csv"), "min_confidence": 0}
    models = {
        "chat": {"kind": "generator", "source": base, "kv_cache_gb": 0.1, "adapters": {"a": adapters[0]}},
        "auto": router | {"routes": {"pet": "a"}, "default": "chat", "decision_log": True},
        "sparse": {
            "kind": "embedder",
            "source": str(save_masked_lm(home / "mlm", MINILM)),
            "pooling": "splade",
        },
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


def test_an_adapter_and_a_router_are_uploaded_tried_and_rolled_back(live, browser, home):
    def ask(model):
        body = {"model": model, "prompt": "3 cats", "max_tokens": 1}
        return live.http.post("/v1/completions", json=body).raise_for_status().headers["X-Model-Fingerprint"]

    original = ask("a")
    with watched_page(browser, f"{live.url}/#admin") as page:
        enter_key(page, "admin")
        for name, folder in (("a", "adapter"), ("auto", "router")):
            press(page, "Upload")
            choose_upload(page, name, home / folder)
            confirm(page, "Upload")
            expect(card_of(page, name).get_by_role("rowheader").first).to_have_text("Version 1current")
        assert ask("a") != original

        for name in ("a", "auto"):
            press(card_of(page, name), "Roll back to the original")
            confirm(page, "Roll back")
        assert ask("a") == original

        press(card_of(page, "a"), "Canary: version 1")
        page.get_by_label("Weight").last.fill("90")
        confirm(page, "Save")
        seen = [ask("a-canary") for _ in range(30)]
        counts = [seen.count(original), 30 - seen.count(original)]
        requests = card_of(page, "a-canary").locator('[data-heading="Requests"]')
        expect(requests).to_contain_text([f"{count} (" for count in counts])


def test_every_example_of_the_docs_runs_unedited(live, browser, home):
    """It is the last test, because its last example unloads a model. A push needs the user's own file."""
    uploads = {("put", f"/v1/{kind}s/{{name}}"): home / f"{kind}.zip" for kind in ("adapter", "router")}
    for path, kind in (("adapters/pushed", "adapter"), ("routers/auto", "router")):
        live.http.put(f"/v1/{path}", content=(home / f"{kind}.zip").read_bytes()).raise_for_status()
    paths = live.http.get("/openapi.json").json()["paths"]
    operations = [(method, path) for path in paths for method in paths[path]]
    operations.sort(key=lambda operation: operation[1] in ("/v1/load_model", "/v1/unload_model"))

    with watched_page(browser, f"{live.url}/docs") as page:
        enter_key(page, "admin")
        shown = {operation: run_example(page, *operation, uploads.get(operation)) for operation in operations}

    assert len(shown) > 50
    assert {operation: body for operation, (status, body) in shown.items() if status != "200"} == {}
