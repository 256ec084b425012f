"""Versions, keys, usage, batches and decisions through a real server that has two ingress replicas."""

import json
import shutil
import signal
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import openai
import pytest

from cluster.local import signal_all
from tests.checkpoints import save_adapter, save_decoder
from tests.cli.running import refusal, roundhouse
from tests.otlp import receiving
from tests.servers import MINILM, eventually, serve_file, start_server

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
TOPICS = {"weather": ["rain", "snow", "wind", "sunshine"], "food": ["pasta", "soup", "bread", "cheese"]}


def write_examples(path, topics):
    forms = ("Tell me about {}", "Is there {} today?", "I like {}", "What goes with {}?")
    rows = [
        {"text": f.format(word), "label": label} for label in topics for word in topics[label] for f in forms
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def config(tiny, folder, ingress_replicas):
    base, adapters = tiny
    generator = {"kind": "generator", "source": base, "max_tokens": 30000, "kv_cache_gb": 0.1, "threads": 1}
    models = {"tiny": generator | {"adapters": {"own": adapters[2]}}}
    deployments = [
        {"name": "tiny", "max_ongoing_requests": 4, "max_queued_requests": 8},
        {"name": "ingress", "num_replicas": ingress_replicas},
    ]
    if ingress_replicas > 1:
        router = {"kind": "router", "source": MINILM, "examples": write_examples(folder / "a.jsonl", TOPICS)}
        models["auto"] = router | {"routes": {"food": "own"}, "default": "tiny", "decision_log": True}
    return serve_file(models, deployments, state_dir=str(folder / "state"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("teams")


@pytest.fixture(scope="module")
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def live(tiny, folder, receiver):
    variables = {"ROUNDHOUSE_ADMIN_KEY": "admin"} | receiver.variables
    with start_server(config(tiny, folder, 2), api_key="old", **variables) as server:
        server.http.headers["Authorization"] = "Bearer admin"
        eventually(lambda: server.http.get("/status").json()["ingress_replicas"] == 2)
        yield server


def command(server, *arguments, **variables):
    return roundhouse(
        *arguments, **{"ROUNDHOUSE_URL": server.url, "ROUNDHOUSE_ADMIN_KEY": "admin"} | variables
    )


def run(server, *arguments, **variables):
    result = command(server, *arguments, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def ask(server, model, key="admin", **body):
    body = {"model": model, "messages": HELLO, "max_tokens": 8, "temperature": 0, "ignore_eos": True} | body
    return server.http.post("/v1/chat/completions", json=body, headers={"Authorization": f"Bearer {key}"})


def answer(server, model, key="admin"):
    reply = ask(server, model, key)
    assert reply.status_code == 200, reply.text
    return reply.headers["X-Model-Fingerprint"], reply.json()["choices"][0]["message"]["content"]


def new_key(server, name, **limits):
    return server.http.post("/v1/keys", json={"name": name} | limits).raise_for_status().json()["key"]


@contextmanager
def endless_stream(server, key):
    body = {"model": "tiny", "messages": HELLO, "max_tokens": 30000, "ignore_eos": True, "stream": True}
    headers = {"Authorization": f"Bearer {key}"}
    with server.http.stream("POST", "/v1/chat/completions", json=body, headers=headers) as reply:
        yield reply


def batch_file(path, count, **body):
    requests = (
        {"model": "tiny", "prompt": f"Line {n}", "temperature": 0, "ignore_eos": True} for n in range(count)
    )
    rows = [
        {"custom_id": str(n), "url": "/v1/completions", "body": each | body}
        for n, each in enumerate(requests)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_an_adapter_is_pushed_split_and_rolled_back(live, tiny, tmp_path):
    _, adapters = tiny
    for source in adapters:
        copy = shutil.copytree(source, tmp_path / "run")
        run(live, "adapter", "push", "team/sql", copy)
        shutil.rmtree(copy)
    first, second, third = (answer(live, f"team/sql@{number}") for number in (1, 2, 3))
    assert len({first, second, third}) == 3
    assert answer(live, "team/sql") == third == answer(live, "own")

    assert "serves version 2" in run(live, "adapter", "rollback", "team/sql")
    assert {answer(live, "team/sql") for _ in range(6)} == {second}

    run(live, "alias", "set", "canary", "team/sql@1=50", "team/sql@2=50")
    served = {user: {ask(live, "canary", user=user).json()["model"] for _ in range(3)} for user in "abcdefgh"}
    assert sorted(set(map(tuple, served.values()))) == [("team/sql@1",), ("team/sql@2",)]
    targets = lambda: live.http.get("/v1/aliases").json()["data"][0]["targets"]  # noqa: E731
    eventually(lambda: sum(target["requests"] for target in targets()) == 24)
    run(live, "alias", "set", "canary", "team/sql@1=1", "team/sql@2=1")
    assert sum(target["requests"] for target in targets()) == 24
    assert "team/sql@2  50%" in run(live, "alias", "list")
    assert (
        "is still served through the alias 'canary'"
        in command(live, "adapter", "rollback", "team/sql").stderr
    )
    run(live, "adapter", "promote", "team/sql", "2", "--move-aliases")
    assert [target["model"] for target in targets()] == ["team/sql@2"]

    assert "team/sql: 3." in run(live, "adapter", "prune", "team/sql", "--keep", "0")
    assert "is a target of 'canary'" in refusal(command(live, "adapter", "remove", "team/sql"))
    assert first[0] in run(live, "adapter", "list")


def test_a_failed_or_interrupted_push_leaves_the_old_version_serving(live, folder, tmp_path):
    before, stored = answer(live, "own"), set((folder / "state").glob("versions/*"))
    other = save_adapter(tmp_path / "other", save_decoder(tmp_path / "base", hidden_size=96))
    cause = refusal(command(live, "adapter", "push", "own", other))
    assert "shape" in cause and str(folder) not in cause

    with socket.create_connection(("127.0.0.1", live.port)) as connection:
        head = "PUT /v1/adapters/own HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer admin\r\n"
        connection.sendall(f"{head}Content-Length: 9000000\r\n\r\n".encode() + bytes(3_000_000))
        eventually(lambda: list((folder / "state").glob("uploads/*")))
    eventually(lambda: not list((folder / "state").glob("uploads/*")))
    assert (answer(live, "own"), set((folder / "state").glob("versions/*"))) == (before, stored)


def test_feedback_trains_a_router_that_is_pushed_and_rolled_back(live, folder, tmp_path):
    texts = [
        f"Who {verb} the {game} match?"
        for verb in ("won", "lost", "saw")
        for game in ("golf", "tennis", "rugby")
    ]
    for text in texts:
        decision = ask(live, "auto", messages=[{"role": "user", "content": text}]).headers["X-Decision-Id"]
        live.http.post("/v1/feedback", json={"decision_id": decision, "label": "sport"}).raise_for_status()
    assert "9 examples" in run(live, "router", "export", "auto", tmp_path / "feedback.jsonl")
    rows = (folder / "a.jsonl").read_text() + "\n" + (tmp_path / "feedback.jsonl").read_text()
    (tmp_path / "all.jsonl").write_text(rows)
    run(live, "train-router", tmp_path / "all.jsonl", "--source", MINILM, "--out", tmp_path / "router")

    def label():
        reply = live.http.post("/classify", json={"model": "auto", "input": "Who won the football match?"})
        return reply.raise_for_status().json()["data"][0]["label"]

    before, stop, seen = label(), threading.Event(), set()

    def keep_asking():
        while not stop.wait(0.2):
            seen.add(label())

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(keep_asking)
        try:
            run(live, "router", "push", "auto", tmp_path / "router")
        finally:
            stop.set()
        asking.result()
    shutil.rmtree(tmp_path / "router")
    assert before != "sport" and seen <= {before, "sport"}
    eventually(lambda: {label() for _ in range(6)} == {"sport"})
    run(live, "router", "rollback", "auto")
    eventually(lambda: {label() for _ in range(6)} == {before})


def test_a_key_is_limited_counted_and_revoked_on_every_ingress(live):
    key = run(live, "key", "create", "search", "--models", "own,auto").strip()
    assert ask(live, "tiny", key).json()["error"]["code"] == "model_not_allowed"
    assert ask(live, "tiny", "old").status_code == 200
    usages = [ask(live, "own", key).json()["usage"] for _ in range(6)]

    def counted():
        [row] = live.http.get("/v1/usage", headers={"Authorization": f"Bearer {key}"}).json()["data"]
        return row["requests"], row["prompt_tokens"], row["completion_tokens"]

    eventually(lambda: counted() == (6, sum(usage["prompt_tokens"] for usage in usages), 48))
    assert "search" in run(live, "usage", ROUNDHOUSE_ADMIN_KEY="", ROUNDHOUSE_API_KEY=key)

    other = new_key(live, "leaving")
    with endless_stream(live, other) as reply:
        next(lines := reply.iter_lines())
        run(live, "key", "revoke", "leaving")
        assert {ask(live, "own", other).status_code for _ in range(10)} == {401}
        assert any("has been revoked" in line for line in lines)
    [row] = eventually(lambda: live.http.get("/v1/usage?key=leaving").json()["data"])
    assert row["completion_tokens"] > 0


def test_eval_with_a_limited_key_has_a_loss_if_the_key_covers_the_aliases_target(live, tmp_path):
    run(live, "alias", "set", "front", "own")
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Hello", "expected": "Hi"}))

    def evaluate(name, models):
        keys = {"ROUNDHOUSE_ADMIN_KEY": "", "ROUNDHOUSE_API_KEY": new_key(live, name, models=models)}
        flags = ["--max-tokens", 4, "--json", "--report", tmp_path / "report.html"]
        return json.loads(run(live, "eval", rows, "front", *flags, **keys))

    narrow, wide = evaluate("narrow", ["front"]), evaluate("wide", ["front", "own"])
    run(live, "alias", "remove", "front")
    summaries = [*narrow["models"], *wide["models"]]
    assert [(each["failed"], each["loss_rows"]) for each in summaries] == [(0, 0), (0, 1)]
    assert any("'own'" in warning for warning in narrow["warnings"])


def test_a_rate_limit_spans_the_ingress_replicas(live):
    key = new_key(live, "slow", tokens_per_minute=10)
    assert ask(live, "own", key, max_tokens=100).status_code == 200
    threading.Event().wait(3)  # two polls, by which the other replica has heard of it
    assert {ask(live, "own", key).json()["error"]["code"] for _ in range(10)} == {"rate_limit_exceeded"}


def test_teams_share_no_prefix_cache(live):
    # The template's own system prompt would fill a block, which a key's earlier requests have cached.
    messages = [{"role": role, "content": "A long and secret prompt. " * 10} for role in ("system", "user")]
    one, two = new_key(live, "one"), new_key(live, "two")
    replies = [ask(live, "tiny", key, messages=messages).json() for key in ("old", one, two, two, "old")]
    hits = [bool(reply["usage"]["prompt_tokens_details"]["cached_tokens"]) for reply in replies]
    assert hits == [False, False, False, True, True]


def test_a_flood_of_endless_streams_does_not_starve_another_key(live):
    flooder, victim, stop = new_key(live, "flooder"), new_key(live, "victim"), threading.Event()

    def flood():
        while not stop.wait(0.3):
            with suppress(httpx.ReadError), endless_stream(live, flooder) as reply:
                for _ in reply.iter_lines():
                    if stop.is_set():
                        return

    with ThreadPoolExecutor(16) as pool:
        try:
            floods = [pool.submit(flood) for _ in range(16)]
            eventually(lambda: live.status("tiny")["queued"] >= 6)
            statuses = Counter(ask(live, "tiny", victim).status_code for _ in range(5))
        finally:
            stop.set()
        assert statuses == {200: 5}
        assert [each.result() for each in floods] == [None] * 16


def test_openais_sdk_runs_a_batch_in_which_bad_lines_fail_alone(live, tmp_path):
    client = openai.OpenAI(base_url=f"{live.url}/v1", api_key=new_key(live, "nightly", models=["tiny"]))
    path = batch_file(tmp_path / "in.jsonl", 200, max_tokens=4)
    forbidden = {"custom_id": "other", "body": {"model": "own", "prompt": "Hi"}}
    path.write_text(f"{{broken\n{json.dumps(forbidden)}\n{path.read_text()}")
    file = client.files.create(file=path, purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
    eventually(lambda: client.batches.retrieve(batch.id).status == "completed", timeout=300, pause=1)

    batch = client.batches.retrieve(batch.id)
    assert batch.request_counts.to_dict() == {"total": 202, "completed": 200, "failed": 2}
    results = [json.loads(line) for line in client.files.content(batch.output_file_id).text.splitlines()]
    assert [result["custom_id"] for result in results] == list(map(str, range(200)))
    direct = client.completions.create(
        model="tiny", prompt="Line 7", temperature=0, max_tokens=4, extra_body={"ignore_eos": True}
    )
    assert results[7]["response"]["body"]["choices"][0]["text"] == direct.choices[0].text
    broken, refused = map(json.loads, client.files.content(batch.error_file_id).text.splitlines())
    assert (broken["error"]["message"][:7], refused["response"]["status_code"]) == ("Line 1:", 403)


def test_endless_batch_lines_yield_to_live_requests(live, tmp_path):
    file = live.openai.files.create(
        file=batch_file(tmp_path / "in.jsonl", 200, max_tokens=30000), purpose="batch"
    )
    batch = live.openai.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    eventually(lambda: live.status("tiny")["engine"].get("running", 0) >= 2)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: ask(live, "tiny", max_tokens=50).status_code, range(12))) == {200}
    result = command(live, "batch", tmp_path / "in.jsonl", "--cancel", batch.id, ROUNDHOUSE_ADMIN_KEY="old")
    assert (result.returncode, "200 failed" in result.stderr) == (3, True)
    eventually(lambda: not live.status("tiny")["engine"]["running"])


def test_every_ingress_finds_a_stored_chat_and_its_record_and_trace(live, receiver, tmp_path):
    key = new_key(live, "storer")
    replies = [ask(live, "own", key, store=True).raise_for_status() for _ in range(6)]
    for reply in replies:
        path = f"/v1/chat/completions/{reply.json()['id']}/feedback"
        live.http.post(path, json={"correction": "Hi."}).raise_for_status()
    as_team = {"ROUNDHOUSE_ADMIN_KEY": "", "ROUNDHOUSE_API_KEY": key}
    assert "Wrote 6 examples" in run(live, "capture", "export", "own", str(tmp_path / "a.jsonl"), **as_team)
    assert "Deleted 6 chats" in run(live, "capture", "clear", "own", **as_team)

    query = {"name": replies[0].headers["X-Request-Id"]}
    eventually(lambda: live.http.get("/v1/requests", params=query).json()["data"])
    [record] = live.http.get("/v1/requests", params=query).json()["data"]
    assert (record["key"], record["fingerprint"]) == ("storer", replies[0].json()["system_fingerprint"])
    assert {"queue", "adapter_load", "tokenize", "prefill", "decode"} < record["ms"].keys()
    assert f"prefill;dur={record['ms']['prefill']}" in replies[0].headers["Server-Timing"]
    eventually(
        lambda: ("chat own", record["trace_id"]) in [(s.name, s.trace_id.hex()) for s in receiver.spans]
    )


def test_after_sigkill_a_batch_resumes_and_the_rest_is_there(live, tiny, folder, tmp_path):
    """It is the last test, because it kills the server."""
    path = batch_file(tmp_path / "in.jsonl", 300, max_tokens=16)
    run(live, "adapter", "push", "sql", tiny[1][0])
    key, asker = run(live, "key", "create", "team").strip(), new_key(live, "asker")
    before = answer(live, "sql", asker)
    eventually(lambda: live.http.get("/v1/usage?key=asker").json()["data"])
    client = openai.OpenAI(base_url=f"{live.url}/v1", api_key=key)
    file = client.files.create(file=path, purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
    eventually(lambda: client.batches.retrieve(batch.id).request_counts.completed >= 20)
    assert client.batches.retrieve(batch.id).status == "in_progress"
    signal_all(live.processes(), signal.SIGKILL)

    with start_server(config(tiny, folder, 1), ROUNDHOUSE_ADMIN_KEY="admin") as server:
        assert server.http.get("/v1/models").status_code == 401
        assert answer(server, "sql", asker) == before
        run(server, "batch", path, "--resume", batch.id, ROUNDHOUSE_ADMIN_KEY="", ROUNDHOUSE_API_KEY=key)
        usage = {row["key"]: row["requests"] for row in json.loads(run(server, "usage", "--json"))}
    results = [json.loads(line) for line in (tmp_path / "in.results.jsonl").read_text().splitlines()]
    assert [result["custom_id"] for result in results] == list(map(str, range(300)))
    assert usage["asker"] == 2 and usage["team"] >= 300
