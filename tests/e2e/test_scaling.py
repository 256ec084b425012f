"""Several ingress replicas, behind Ray's proxy."""

import os
import time
from contextlib import ExitStack

import pytest

from tests.checkpoints import SMOLLM
from tests.servers import eventually, serve_file, start_server

pytestmark = pytest.mark.slow

# Longer than the 20 s for which Ray would let a replica drain. With 180 it also outlasts HAProxy's 120 s.
SECONDS = float(os.environ.get("STREAM_SECONDS", 25))
SCALED_DOWN = "Removing 1 replica from Deployment(name='ingress'"
LONG = {"model": "chat", "prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True}


def test_streams_outlive_the_ingress_scaling_up_and_down():
    scaling = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 4}
    scaling |= {
        "upscale_delay_s": 0,
        "downscale_delay_s": 0,
        "metrics_interval_s": 1,
        "look_back_period_s": 2,
    }
    models = {"chat": {"kind": "generator", "source": SMOLLM, "max_tokens": 8000, "threads": 1}}
    document = serve_file(models, [{"name": "ingress", "autoscaling_config": scaling}])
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
