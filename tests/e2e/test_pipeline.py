"""A model whose layers are in two actors."""

from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from app.config import GeneratorConfig
from tests.servers import eventually, serve_file, start_server
from tests.text.asking import PROMPT, EngineWithAdapters, alone, request

pytestmark = pytest.mark.slow


def stages(server):
    found = []
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            found += [process] * ("StageActor" in " ".join(process.cmdline()))
    return found


def test_a_split_model_writes_what_the_whole_does_and_recovers_from_the_loss_of_a_stage(tiny, steering):
    base, [adapter, *_] = tiny
    settings = {"kind": "generator", "source": base, "kv_cache_gb": 0.01, "threads": 1, "steering": steering}
    scales = {"base": None, "a": {"both": 1, "added": 2}}
    whole = EngineWithAdapters(GeneratorConfig(**settings), Path(base), {"a": Path(adapter)}, 1)
    with closing(whole):
        expected = {
            name: alone(whole, request(name, max_tokens=20, steering=scales[name])).text for name in scales
        }

    split = {"pipeline_stages": [{"layers": [0, 0]}, {"layers": [1, 1]}], "cold_start_timeout_s": 0.5}
    with start_server(serve_file({"base": settings | split | {"adapters": {"a": adapter}}})) as server:

        def ask(model):
            body = {"model": model, "prompt": PROMPT, "max_tokens": 20, "temperature": 0}
            return server.http.post("/v1/completions", json=body | {"steering": scales[model]})

        def texts():
            return {name: ask(name).json()["choices"][0]["text"] for name in expected}

        assert texts() == expected
        assert server.status("base")["fingerprint"] == whole.info.fingerprint

        victim, other = stages(server)
        victim.kill()
        eventually(lambda: server.status("base")["missing_layers"])
        refusal = ask("base")
        assert refusal.status_code == 503 and "Missing layers: 0, 1." in refusal.json()["error"]["message"]
        assert server.http.get("/health").status_code == 200

        eventually(lambda: server.status("base")["state"] == "ready", timeout=600, pause=0.5)
        assert texts() == expected
        assert len(stages(server)) == 2 and other not in stages(server)
