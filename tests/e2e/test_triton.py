"""The GPU path's kernels, graph buffers and sampling behind the real server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kernels.triton_device import DEVICE  # isort: skip (it skips the module where there is no Triton)

from tests.servers import serve_file, start_server

pytestmark = pytest.mark.slow


def test_triton_answers_as_the_cpu_kernels_do(server, tiny):
    base, adapters = tiny
    model = {"kind": "generator", "source": base, "adapters": {"a": adapters[0], "b": adapters[1]}}
    model |= {"runtime": "triton", "dtype": "float32", "kv_cache_gb": 0.01, "context_length": 64}
    model |= {"kv_cache_dtype": "float16"}  # as precise as the CPU kernels' cache
    model |= {"max_queue_wait_s": 0}  # in the interpreter, one step can take longer than the default
    options = {"name": "tiny", "ray_actor_options": {"num_gpus": 0.5 if DEVICE.type == "cuda" else 0}}

    def answers(server):
        def ask(name, temperature):
            body = {"model": name, "prompt": "One, two", "max_tokens": 3, "top_p": 0.9, "seed": 1}
            reply = server.http.post("/v1/completions", json=body | {"temperature": temperature})
            return reply.raise_for_status().json()["choices"][0]["text"]

        with ThreadPoolExecutor() as threads:
            return list(threads.map(ask, ["tiny", "a", "b"], [0, 0, 1]))

    with start_server(serve_file({"tiny": model}, [options])) as triton:
        status = triton.status("tiny")
        assert (status["runtime"], status["warnings"]) == ("triton", [])
        assert answers(triton) == answers(server)
