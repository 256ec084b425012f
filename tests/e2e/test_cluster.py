"""A head and two workers. A replica is slow to start, so each test begins with what the last one left."""

import asyncio
import json
import math
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from cluster.local import signal_all
from tests.load import completion
from tests.scenarios.kills import kills
from tests.scenarios.overload import overload
from tests.scenarios.ramp import ramp
from tests.scenarios.rig import PATIENCE_S, first_to_work, start_rig
from tests.scenarios.soak import soak
from tests.servers import eventually

pytestmark = pytest.mark.slow

TOKENS = 1000  # of a stream that is still running when its first token has arrived


@pytest.fixture(scope="module")
def rig(tiny):
    with start_rig(*tiny, workers=2) as rig:
        rig.models["absent"] = {"kind": "generator", "source": "/no/such/folder"}
        yield rig


def cached_tokens(rig, model, prompt):
    reply = rig.http.post("/v1/completions", json={"model": model, "prompt": prompt, "max_tokens": 1})
    return reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def serve_from_two(rig):
    """Wait until requests reach two replicas. The ingress learns of a new one later than the status does."""
    rig.serve(2)

    def replicas_reached():
        start = random.choices(range(20000, 40000), k=32)  # each replica misses it once
        return sum(cached_tokens(rig, "chat", [*start, last]) == 0 for last in range(100, 112))

    eventually(lambda: replicas_reached() == 2, PATIENCE_S)


def embed(rig, texts):
    reply = rig.http.post("/v1/embeddings", json={"model": "embed", "input": texts})
    return [item["embedding"] for item in reply.raise_for_status().json()["data"]]


def open_stream(rig, stack, body):
    """The events of a stream that has begun."""
    response = stack.enter_context(rig.http.stream("POST", "/v1/completions", json=body))
    lines = response.raise_for_status().iter_lines()
    return (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {"))


@contextmanager
def slowed(processes):
    """Their streams stay open for as long as it takes. They run just enough to pass their health checks."""
    done = threading.Event()

    def throttle():
        while not done.is_set():
            signal_all(processes, signal.SIGSTOP)
            done.wait(1)
            signal_all(processes, signal.SIGCONT)
            time.sleep(0.03)

    (thread := threading.Thread(target=throttle)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_every_node_listens_on_loopback_only(rig):
    rig.serve(1)
    sockets = [each for process in rig.cluster.processes() for each in process.net_connections()]
    addresses = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    assert rig.node_of(*rig.replicas()) != "head"


def test_overload_is_answered_or_refused(rig):
    untimed = {"least_share": 0, "refusal_s": math.inf}
    # The other tests change the machine's speed. This much load is refused in both ways all the same.
    load = {"multiples": [20], "overload_tokens": 2 * TOKENS}
    figures = asyncio.run(overload(rig, seconds=4, requests=24, **load, **untimed))
    assert figures["answers"] and figures["refused with 429"] and figures["refused with 504"]


def test_load_adds_a_replica_and_its_end_removes_it(rig):
    assert asyncio.run(ramp(rig, replicas=2, hold_s=2))["most replicas"] == 2


def test_a_prefix_is_found_where_it_was_cached(rig):
    serve_from_two(rig)
    for index, model in enumerate(["a", "b", *["chat"] * 4]):
        prefix = list(range(1000 * index + 100, 1000 * index + 228))
        assert cached_tokens(rig, model, [*prefix, 100]) == 0
        assert {cached_tokens(rig, model, [*prefix, last]) for last in range(101, 106)} == {len(prefix)}


def test_streams_outlive_a_replica_and_a_node(rig):
    figures = asyncio.run(kills(rig, times=int(os.environ.get("KILLS", 1)), replicas=2))
    assert figures["streams resumed after a kill"] and figures["streams resumed after the node's loss"]


def test_a_popular_adapter_spills_over_and_its_streams_finish_through_a_scale_down(rig):
    serve_from_two(rig)
    prompt, failovers = list(range(9000, 9129)), rig.total("failovers")
    cached_tokens(rig, "a", prompt)
    with ExitStack() as stack:
        streams = [open_stream(rig, stack, completion(prompt, TOKENS, model="a")) for _ in range(8)]
        with slowed(rig.replicas()):
            rig.deploy()
            eventually(lambda: rig.status()["replicas"] == 1)
            assert rig.status()["running"] == len(streams)
        usages = [list(stream)[-1]["usage"] for stream in streams]
    assert {usage["completion_tokens"] for usage in usages} == {TOKENS}
    cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    assert cached[0] == 128 and cached.count(0) == 1  # the first to reach the other replica
    assert rig.total("failovers") == failovers


def test_a_sleeping_model_is_woken_and_a_call_outlives_its_replica(rig):
    rig.serve(1)
    assert (rig.status("embed")["state"], rig.replicas("embed")) == ("sleeping", [])
    texts = [f"Wagon {number} " + "has left the yard " * 30 for number in range(48)]
    expected, failovers = embed(rig, texts[:1]), rig.total("failovers")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(embed, rig, texts)
        first_to_work(rig.replicas("embed"), cpu_s=0.1).kill()
        vectors = call.result()
    assert len(vectors) == len(texts) and vectors[0] == pytest.approx(expected[0], abs=1e-5)
    assert rig.total("failovers") == failovers + 1


def test_mixed_work_with_disconnects_leaves_nothing_held(rig):
    figures = asyncio.run(soak(rig, minutes=0.1, rate=5, replicas=1, most_growth=math.inf))
    assert figures["answers"] and figures["disconnects"]


def test_an_idle_model_goes_to_sleep(rig):
    rig.deploy()
    embed(rig, ["Awake?"])
    rig.wait_for(0, "embed")
    eventually(lambda: rig.status("embed")["state"] == "sleeping")


def test_a_stream_finishes_through_a_redeploy(rig):
    rig.serve(1)
    [old] = rig.replicas()
    rig.models["chat"]["max_tokens"] = 5  # any change to a model restarts every deployment
    with ExitStack() as stack:
        stream = open_stream(rig, stack, completion("Once", 2 * TOKENS, model="chat"))
        with slowed([old]):
            rig.deploy()
            eventually(lambda: len(rig.replicas()) == 2, PATIENCE_S, pause=0.5)
        assert list(stream)[-1]["usage"]["completion_tokens"] == 2 * TOKENS
    eventually(lambda: not old.is_running())
    rig.wait_for(1)
    reply = rig.http.post("/v1/completions", json={"model": "chat", "prompt": "Once", "ignore_eos": True})
    assert reply.json()["usage"]["completion_tokens"] == 5


def test_a_missing_folder_is_named_with_the_node_that_lacks_it(rig):
    rig.serve(1)
    reply = rig.http.post("/v1/completions", json={"model": "absent", "prompt": "Once"})
    assert reply.status_code == 503
    assert "/no/such/folder" in reply.text and "on node" in reply.text
