"""Models that are added, changed and removed on a running server. The tests run in order, on one state."""

import json
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests.servers import MINILM, RAY_SERVE_RUN, eventually, serve_file, start_server, title

pytestmark = pytest.mark.slow

ADMIN = {"Authorization": "Bearer admin"}
ASK = {"prompt": list(range(100, 120)), "temperature": 0, "max_tokens": 4}


@pytest.fixture(scope="module")
def home(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    shutil.copytree(tiny[0], home / "models/base")
    shutil.copytree(tiny[1][0], home / "models/adapter")
    return home


def generator(home, **keys):
    source = str(home / "models/base")
    return {"kind": "generator", "source": source, "threads": 1, "kv_cache_gb": 0.05} | keys


def config(home, **embed):
    """`chat` takes the node's only "slot", so two versions that need it cannot run together."""
    models = {"chat": generator(home), "embed": {"kind": "embedder", "source": MINILM} | embed}
    deployments = [{"name": "chat", "ray_actor_options": {"num_cpus": 1, "resources": {"slot": 1}}}]
    return serve_file(models, deployments, state_dir=str(home / "state"), model_roots=[str(home / "models")])


@pytest.fixture(scope="module")
def running():
    with ExitStack() as stack:
        yield stack


def start(running, document, *command):
    variables = {"ROUNDHOUSE_ADMIN_KEY": "admin", "RAY_OVERRIDE_RESOURCES": '{"slot": 1, "CPU": 2}'}
    return running.enter_context(start_server(document, *command, **variables))


@pytest.fixture(scope="module")
def live(running, home):
    return start(running, config(home))


def put(server, name, body, **query):
    return server.http.put(f"/v1/models/{name}", json=body, params=query, headers=ADMIN)


def ask(server, model):
    return server.http.post("/v1/completions", json=ASK | {"model": model})


def fingerprint(reply):
    return reply.raise_for_status().headers["X-Model-Fingerprint"]


@contextmanager
def traffic(server, model):
    """Yields the fingerprints that answer for a model during the block. Nothing may fail meanwhile."""
    done, seen = threading.Event(), Counter()

    def send():
        while not done.wait(0.2):
            seen[fingerprint(ask(server, model))] += 1

    def watch():
        while not done.wait(0.5):
            server.http.post("/embed", json={"texts": ["a bystander"]}).raise_for_status()
            server.http.get("/ready").raise_for_status()

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(send), pool.submit(watch)]
        try:
            yield seen
        finally:
            done.set()
    for client in clients:
        client.result()


def test_without_room_for_both_versions_requests_wait_and_a_failure_brings_the_old_one_back(live, home):
    before = fingerprint(ask(live, "chat"))
    with traffic(live, "chat") as seen:
        reply = put(live, "chat", generator(home, steering={"gone": str(home / "models/gone.gguf")}))
        assert (reply.status_code, "nothing was changed" in reply.text) == (400, True)
        assert live.status("chat")["state"] == "ready"
    assert set(seen) == {before}


def test_a_stream_finishes_on_the_old_version_while_the_new_one_takes_over(live, home):
    endless = {
        "model": "chat",
        "prompt": "Hi",
        "max_tokens": 4000,
        "ignore_eos": True,
        "stream": True,
    }
    body = generator(home, arithmetic="exact", deployment={"ray_actor_options": {"num_cpus": 1}})
    [old] = live.replicas("chat")
    live.http.put("/v1/generators/chat/power", json={"power_percent": 1}, headers=ADMIN).raise_for_status()
    with live.http.stream("POST", "/v1/completions", json=endless) as stream:
        lines = (line for line in stream.iter_lines() if line.startswith("data: {"))
        first = json.loads(next(lines)[6:])
        reply = put(live, "chat", body).raise_for_status().json()
        assert (reply["action"], reply["changes"]["arithmetic"]) == ("replaced", [None, "exact"])
        live.http.delete("/v1/generators/chat/power", headers=ADMIN).raise_for_status()
        assert fingerprint(ask(live, "chat")) == reply["fingerprint"] != fingerprint(stream)
        assert old.is_running()
        chunks = [first, *(json.loads(line[6:]) for line in lines)]
    reasons = Counter(choice["finish_reason"] for chunk in chunks for choice in chunk["choices"])
    assert reasons["length"] == 1
    eventually(lambda: not old.is_running())


def test_a_reload_from_a_damaged_folder_leaves_the_model_serving(live, home):
    weights = next((home / "models/base").glob("*.safetensors"))
    whole = weights.rename(home / "whole")
    weights.write_bytes(whole.read_bytes()[:1000])
    with traffic(live, "chat") as seen:
        reply = live.http.post("/v1/load_model", json={"model": "chat"}, headers=ADMIN)
    whole.replace(weights)
    assert (reply.status_code, len(seen)) == (400, 1)
    eventually(lambda: live.status("chat")["load_error"] and len(live.replicas("chat")) == 1)


def test_adapters_and_slots_change_without_a_reload(live, home):
    # Serve may still be starting, and then stopping, a last replica for the reload that failed.
    replicas = [
        each for each in live.replicas("chat") + live.replicas("embed") if "__init__" not in title(each)
    ]
    body = generator(home, arithmetic="exact", adapters={"a": str(home / "models/adapter")})
    assert put(live, "chat", body).raise_for_status().json()["action"] == "updated"
    assert fingerprint(ask(live, "a")) != fingerprint(ask(live, "chat"))
    assert put(live, "chat", body).json()["action"] == "unchanged"

    body = {"kind": "embedder", "source": MINILM, "deployment": {"max_ongoing_requests": 3}}
    assert put(live, "embed", body).raise_for_status().json()["action"] == "updated"
    eventually(lambda: live.http.get("/info").json()["max_concurrent_requests"] == 3)
    eventually(lambda: live.replicas("chat") + live.replicas("embed") == replicas)


def test_what_ray_cannot_place_or_does_not_know_is_refused_at_once(live, home):
    for options, cause in [
        ({"ray_actor_options": {"num_gpus": 64}}, "no room for"),
        ({"ray_actor_options": {"num_cpu": 1}}, "did you mean 'num_cpus'"),
        ({"ray_actor_options": {"resources": {"slot": "all"}}}, "deployment"),
        ({"num_replicas": 0}, "num_replicas"),
        ({"autoscaling_config": {"min_replicas": 2, "max_replicas": 1}}, "max_replicas"),
    ]:
        reply = put(live, "new", generator(home, deployment=options))
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text


def test_a_model_is_added_that_can_sleep_and_one_of_the_configs_is_removed(live):
    scaling = {"min_replicas": 0, "max_replicas": 1, "downscale_to_zero_delay_s": 1, "downscale_delay_s": 1}
    scaling |= {"metrics_interval_s": 0.5, "look_back_period_s": 1}
    body = {"kind": "embedder", "source": MINILM, "deployment": {"autoscaling_config": scaling}}
    with traffic(live, "a") as seen:
        assert put(live, "vectors", body, etag="absent").raise_for_status().json()["action"] == "added"
        live.http.delete("/v1/models/embed", headers=ADMIN).raise_for_status()
    assert len(seen) == 1
    eventually(lambda: not live.replicas("embed") and live.status("vectors")["state"] == "sleeping")
    assert len(live.openai.embeddings.create(model="vectors", input="wake up").data[0].embedding) == 384


def test_changes_outlast_the_registry_and_the_server_until_the_config_changes(running, live, home):
    before, [replica] = fingerprint(ask(live, "a")), live.replicas("chat")
    live.replicas("registry")[0].kill()
    eventually(lambda: live.http.get("/v1/usage").status_code == 200 and live.replicas("registry"), 120)
    assert (fingerprint(ask(live, "a")), live.replicas("chat")) == (before, [replica])
    running.close()

    server = start(running, config(home, max_inputs=7), RAY_SERVE_RUN)
    assert fingerprint(ask(server, "a")) == before
    models = server.http.get("/v1/config", headers=ADMIN).json()["models"]
    origins = {name: model["origin"] for name, model in models.items()}
    assert origins == {"chat": "live", "embed": "config", "vectors": "live"}
    assert "'embed' was dropped" in server.http.get("/status").json()["warnings"][0]
    eventually(lambda: len(server.replicas("chat")) == 1)

    with traffic(server, "chat"):
        assert put(server, "embed", {"kind": "embedder", "source": MINILM}).json()["action"] == "replaced"
    eventually(lambda: len(server.replicas("embed")) == 1)
