"""A generator's default slots and queue follow its device."""

import json
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

from app.config import parse_config
from app.deployments.binding import deployment_defaults
from tests.servers import RAY_SERVE_RUN, ROUNDHOUSE, eventually, serve_file, start_server

GPU = {"ray_actor_options": {"num_gpus": 0.5}}


@pytest.mark.parametrize(
    ("keys", "overrides", "limits"),
    [
        ({}, {}, (16, 64)),
        ({}, GPU, (256, 1024)),
        ({"device": "cpu"}, GPU, (16, 64)),
        ({"pipeline_stages": 2}, {}, (16, 64)),
        ({"pipeline_stages": 2, "device": "cuda"}, {}, (256, 1024)),
    ],
)
def test_a_generator_on_a_gpu_has_more_slots(keys, overrides, limits):
    config = parse_config({"models": {"chat": {"kind": "generator", "source": "org/model"} | keys}})
    assert deployment_defaults(config.models["chat"], overrides)[1:3] == limits


@pytest.mark.slow
@pytest.mark.parametrize("command", [ROUNDHOUSE, RAY_SERVE_RUN], ids=["ours", "rays"])
def test_the_builder_learns_which_deployments_have_a_gpu(tiny, command):
    never = {"ray_actor_options": {"num_gpus": 1, "resources": {"absent": 1}}}
    deployment = {"name": "chat", "autoscaling_config": {"min_replicas": 0}} | never
    document = serve_file({"chat": {"kind": "generator", "source": tiny[0]}}, [deployment])
    body = json.dumps({"model": "chat", "prompt": "Hi"})
    with start_server(document, command) as server, ExitStack() as stack:
        for _ in range(100):  # more than a CPU's slots and queue hold
            connection = stack.enter_context(closing(HTTPConnection("127.0.0.1", server.port)))
            connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        eventually(lambda: sum(map(server.status("chat").get, ("running", "queued"))) == 100)
