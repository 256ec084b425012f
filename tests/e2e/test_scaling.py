"""Autoscaling of models and of the ingress, behind Ray's proxy."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

from tests.checkpoints import SMOLLM
from tests.servers import MINILM, RAY_SERVE_RUN, eventually, serve_file, start_server

pytestmark = pytest.mark.slow

# Longer than the 20 s for which Ray would let a replica drain. With 180 it also outlasts HAProxy's 120 s.
SECONDS = float(os.environ.get("STREAM_SECONDS", 25))
SCALED_DOWN = "Removing 1 replica from Deployment(name='ingress'"
LONG = {"model": "chat", "prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True}
PROMPTLY = {"upscale_delay_s": 0, "downscale_delay_s": 0, "metrics_interval_s": 1, "look_back_period_s": 2}


def one_or_two(name, target):
    scaling = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": target}
    return {"name": name, "autoscaling_config": scaling | PROMPTLY}


def test_models_scale_with_the_requests_that_wait_in_the_ingress(tiny):
    """Ray sees at most 16 calls to the generator and 3 to the embedder, so this needs `report_demand`."""
    chat = {"kind": "generator", "source": tiny[0], "max_tokens": 30000, "kv_cache_gb": 0.2, "threads": 1}
    models = {"chat": chat | {"power_percent": 10, "max_queue_wait_s": 0}}
    models["embed"] = {"kind": "embedder", "source": MINILM, "threads": 1, "max_queue_wait_s": 0}
    document = serve_file(models, [one_or_two("chat", 16), one_or_two("embed", 8)])
    with start_server(document, RAY_SERVE_RUN, api_key="admin", ROUNDHOUSE_ADMIN_KEY="admin") as server:
        key = server.http.post("/v1/keys", json={"name": "team"}).raise_for_status().json()["key"]
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        endless, stop = json.dumps(LONG | {"max_tokens": 30000, "stream": False}), threading.Event()

        def embed():
            while not stop.is_set():
                server.http.post(
                    "/embed", json={"model": "embed", "texts": ["word " * 200]}
                ).raise_for_status()

        with ExitStack() as load:
            pool = load.enter_context(ThreadPoolExecutor(48))
            load.callback(stop.set)
            embedding = [pool.submit(embed) for _ in range(48)]
            for _ in range(40):
                connection = load.enter_context(closing(HTTPConnection("127.0.0.1", server.port)))
                connection.request("POST", "/v1/completions", endless, headers)
            eventually(lambda: server.status("embed")["replicas"] == 2, timeout=240, pause=0.5)
            stop.set()
            eventually(lambda: server.status("chat")["engine"].get("running") == 32, timeout=240, pause=0.5)
        assert [each.result() for each in embedding] == [None] * 48
        eventually(lambda: len(server.replicas("chat")) == len(server.replicas("embed")) == 1, pause=0.5)


def test_streams_outlive_the_ingress_scaling_up_and_down():
    models = {"chat": {"kind": "generator", "source": SMOLLM, "max_tokens": 8000, "threads": 1}}
    document = serve_file(models, [one_or_two("ingress", 4)])
    with start_server(document) as server, ExitStack() as kept:
        logs = list(server.folder.glob("ray/session_latest/logs/serve/controller*.log"))

        def open_stream(stack):
            response = stack.enter_context(server.http.stream("POST", "/v1/completions", json=LONG))
            return filter(None, response.iter_lines())

        streams = [open_stream(kept)]
        with ExitStack() as crowd:
            for _ in range(7):
                open_stream(crowd)
            eventually(lambda: server.http.get("/status").json()["ingress_replicas"] == 2, timeout=120)
            streams += [open_stream(kept), open_stream(kept)]  # at least one goes to the idle replica
        eventually(lambda: any(SCALED_DOWN in log.read_text() for log in logs))

        until = time.monotonic() + SECONDS
        while time.monotonic() < until:
            for stream in streams:
                assert '"finish_reason":null' in next(stream)
        assert sum("roundhouse:ingress" in process.cmdline()[0] for process in server.processes()) == 2
        eventually(lambda: server.status("chat")["engine"]["running"] == len(streams))
