"""The GPU path's kernels, graph buffers and sampling behind the real server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kernels.triton_device import DEVICE  # isort: skip (it skips the module where there is no Triton)

from roundhouse import LocalClient
from tests.servers import serve_file, start_server

pytestmark = pytest.mark.slow


def test_triton_answers_as_the_cpu_kernels_do(tiny):
    base, adapters = tiny
    shared = {"source": base, "adapters": {"a": adapters[0], "b": adapters[1]}, "arithmetic": "exact"}
    shared |= {"kv_cache_gb": 0.01, "context_length": 64}
    # In the interpreter, one step can take longer than the default wait.
    model = shared | {"kind": "generator", "runtime": "triton", "max_queue_wait_s": 0}
    options = {"name": "tiny", "ray_actor_options": {"num_gpus": 0.5 if DEVICE.type == "cuda" else 0}}
    body = {"prompt": "One, two", "max_tokens": 3, "top_p": 0.9, "seed": 1}
    bodies = [body | {"model": name, "temperature": t} for name, t in (("tiny", 0), ("a", 0), ("b", 1))]
    with LocalClient(**shared, name="tiny", device="cpu") as cpu:
        expected = [cpu.completions.create(**each).choices[0].text for each in bodies]

    with start_server(serve_file({"tiny": model}, [options])) as triton, ThreadPoolExecutor() as threads:
        status = triton.status("tiny")
        assert (status["runtime"], status["warnings"]) == ("triton", [])
        replies = threads.map(lambda each: triton.http.post("/v1/completions", json=each), bodies)
        assert [reply.raise_for_status().json()["choices"][0]["text"] for reply in replies] == expected
