"""Changes to a running server with two ingress and two generator replicas, and what is left after a crash."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.servers import RAY_SERVE_RUN, eventually, serve_file, start_server

pytestmark = pytest.mark.slow

ADMIN = {"Authorization": "Bearer admin"}
PROMPT = list(range(100, 200))


@pytest.fixture(scope="module")
def home(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "watched").mkdir()
    for index, adapter in enumerate(tiny[1]):
        shutil.copytree(adapter, home / "roots" / f"v{index}")
    broken = shutil.copytree(tiny[1][0], home / "roots/broken") / "adapter_config.json"
    broken.write_text(broken.read_text().replace('"r": 8', '"r": 4'))
    return home


def config(tiny, home, deployments=(), **models):
    chat = {"kind": "generator", "source": tiny[0], "threads": 1, "kv_cache_gb": 0.1, "preload": True}
    chat |= {"adapter_dir": str(home / "watched"), "adapter_roots": [str(home / "roots")]}
    chat |= {"adapters": {"broken": str(home / "roots/broken")}, "disk_cache": {"path": str(home / "kv")}}
    return serve_file({"chat": chat, **models}, deployments, state_dir=str(home / "state"))


@pytest.fixture(scope="module")
def live(tiny, home):
    deployments = [{"name": name, "num_replicas": 2} for name in ("ingress", "chat")]
    with start_server(config(tiny, home, deployments), api_key="key", ROUNDHOUSE_ADMIN_KEY="admin") as server:
        eventually(lambda: "Ready" in server.output, timeout=300)
        yield server


def ask(server, model, **options):
    body = {"model": model, "prompt": PROMPT, "temperature": 0, "max_tokens": 8} | options
    return server.http.post("/v1/completions", json=body)


def said(reply):
    body = reply.raise_for_status().json()
    return body["system_fingerprint"], body["choices"][0]["text"]


def load(server, name, path, **options):
    body = {"lora_name": name, "lora_path": str(path)} | options
    return server.http.post("/v1/load_lora_adapter", json=body, headers=ADMIN)


def test_a_bad_adapter_fails_alone_and_replaces_nothing(live, home):
    assert live.status("chat")["adapter_states"]["broken"]["state"] == "failed"
    refused = ask(live, "broken")
    assert (refused.status_code, "shape" in refused.text) == (503, True)

    fingerprint = load(live, "kept", home / "roots/v0").json()["fingerprint"]
    refused = load(live, "kept", home / "roots/broken", load_inplace=True)
    assert (refused.status_code, "shape" in refused.text) == (400, True)
    assert said(ask(live, "kept"))[0] == fingerprint


def test_the_power_limit_changes_without_a_restart(live):
    def limit(percent, name="chat", headers=ADMIN):
        return live.http.put(f"/v1/generators/{name}/power", json={"power_percent": percent}, headers=headers)

    expected = said(ask(live, "chat"))
    assert limit(20).json()["power_percent"] == live.status("chat")["power_percent"] == 20
    assert said(ask(live, "chat")) == expected
    refused = [limit(0), limit(101), limit(50, "broken"), limit(50, headers={})]
    assert [reply.status_code for reply in refused] == [400, 400, 404, 401]
    reset = live.http.delete("/v1/generators/chat/power", headers=ADMIN)
    assert reset.json()["power_percent"] == live.status("chat")["power_percent"] == 100


def test_changes_need_the_admin_key_and_a_configured_folder(live, tiny):
    assert live.http.post("/v1/unload_lora_adapter", json={"lora_name": "broken"}).status_code == 401
    assert load(live, "x", tiny[1][0]).status_code == 400


def test_replacing_under_load_fails_nothing_and_every_reply_fits_its_fingerprint(live, home):
    texts = {}
    for index in range(3):
        load(live, f"v{index}", home / f"roots/v{index}").raise_for_status()
        texts |= [said(ask(live, f"v{index}"))]
    assert len(set(texts.values())) == 3
    mine, done = shutil.copytree(home / "roots/v0", home / "roots/mine"), threading.Event()
    load(live, "mine", mine).raise_for_status()

    def client(_):
        return [said(ask(live, "mine")) for _ in iter(done.is_set, True)]

    with ThreadPoolExecutor(16) as pool:
        replies = pool.map(client, range(16))
        try:
            for index in (1, 2, 0):
                shutil.copytree(home / f"roots/v{index}", mine, dirs_exist_ok=True)
                fingerprint = load(live, "mine", mine, load_inplace=True).json()["fingerprint"]
                assert {said(ask(live, "mine"))[0] for _ in range(3)} == {fingerprint}
        finally:
            done.set()
    assert {reply for some in replies for reply in some} == set(texts.items())


def test_a_folder_is_found_without_a_restart_and_served_once_whole(live, home):
    weights = shutil.copytree(home / "roots/v1", home / "watched/dropped") / "adapter_model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:1000])
    assert ask(live, "dropped").status_code == 503
    weights.write_bytes(whole)
    first = said(ask(live, "dropped"))

    shutil.copytree(home / "roots/v2", weights.parent, dirs_exist_ok=True)
    eventually(lambda: said(ask(live, "dropped")) != first)
    live.http.post("/v1/unload_lora_adapter", json={"lora_name": "dropped"}, headers=ADMIN).raise_for_status()
    assert {ask(live, "dropped").status_code for _ in range(4)} == {404}


def test_an_alias_rolls_out_and_back(live, home):
    def answering(**targets):
        live.http.put("/v1/aliases/prod", json={"targets": targets}, headers=ADMIN).raise_for_status()
        return {ask(live, "prod", max_tokens=1).json()["model"] for _ in range(25)}

    load(live, "canary", home / "roots/v1", system_prompt="Be brief.").raise_for_status()
    assert answering(chat=1, canary=1) == {"chat", "canary"}
    assert answering(chat=0, canary=1) == {"canary"}
    chat = {"model": "prod", "messages": [{"role": "user", "content": "Hi"}]}
    tokens = live.http.post("/tokenize", json=chat).json()["tokens"]
    assert "Be brief." in live.http.post("/detokenize", json={"model": "prod", "tokens": tokens}).text


def test_a_flooded_adapter_does_not_starve_another(live, home):
    load(live, "flooded", home / "roots/v2", max_concurrent_requests=2).raise_for_status()
    endless = {"model": "flooded", "prompt": "Hi", "max_tokens": 4000, "ignore_eos": True}

    def flood(_):
        with suppress(httpx.TimeoutException):
            live.http.post("/v1/completions", json=endless, timeout=6)

    with ThreadPoolExecutor(60) as pool:
        pool.map(flood, range(60))
        eventually(lambda: live.status("chat")["queued"] > 16)
        assert ask(live, "chat").status_code == 200
        assert live.status("chat")["queued"] > 16
        assert live.status("chat")["engine"]["running"] <= 2 + 1


def test_a_model_is_unloaded_and_loaded_again(live):
    def order(route):
        live.http.post(route, json={"model": "chat"}, headers=ADMIN).raise_for_status()

    def reaches(state):
        assert live.http.get("/health").status_code == 200
        return live.status("chat")["state"] == state

    before = said(ask(live, "chat"))
    order("/v1/unload_model")
    eventually(lambda: reaches("unloaded"))
    assert ask(live, "chat").status_code == 503
    eventually(lambda: not live.replicas("chat"))

    order("/v1/load_model")
    assert reaches("ready")
    assert said(ask(live, "chat")) == before


def test_after_sigkill_names_and_kv_are_back(live, tiny, home):
    prompt = list(range(300, 500))
    load(live, "last", home / "roots/v2").raise_for_status()
    live.http.put("/v1/aliases/final", json={"targets": {"last": 1}}, headers=ADMIN).raise_for_status()
    files = len(list((home / "kv").rglob("*")))
    before = said(ask(live, "final", prompt=prompt))
    eventually(lambda: len(list((home / "kv").rglob("*"))) >= files + 6)
    for process in live.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()

    with start_server(config(tiny, home), RAY_SERVE_RUN) as server:
        reply = ask(server, "final", prompt=prompt)
        assert said(reply) == before
        assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
