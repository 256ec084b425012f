"""Ray's own `serve run`, with its proxy in front. It serves the Qwen config, beside a model that fails."""

import signal
from contextlib import suppress

import httpx
import openai
import pytest

from tests.servers import RAY_SERVE_RUN, eventually, shipped, start_server, title

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def live(tiny, tmp_path_factory):
    base, adapters = tiny
    document = shipped("configs/qwen-designgym.yaml") | {"http_options": {"host": "0.0.0.0"}}
    args = document["applications"][0]["args"]
    args |= {"allow_anonymous": True, "max_request_mib": 1}
    models = args["models"]
    models["base"] |= {
        "source": base,
        "max_tokens": 30000,
        "adapters": dict(zip(models["base"]["adapters"], adapters, strict=True)),
    }
    models["broken"] = {"kind": "embedder", "source": str(tmp_path_factory.mktemp("models") / "gone")}
    with start_server(document, RAY_SERVE_RUN, wait_for="/health") as server:
        yield server


def test_the_adapters_answer_beside_the_model_that_failed(live):
    answers = [live.chat(model, "Hello") for model in ("base", "sft", "grpo", "smoke")]
    assert len({text for text, _, _ in answers}) == 4

    with pytest.raises(openai.InternalServerError, match=r"no folder .*gone") as caught:
        live.openai.embeddings.create(model="broken", input="hello")
    assert (caught.value.status_code, caught.value.code) == (503, "model_unavailable")
    assert live.status("broken")["state"] == "failed"
    assert live.http.get("/ready").status_code == 503


def test_a_disconnect_ends_the_generation(live):
    request = {"model": "base", "prompt": "Hi", "max_tokens": 30000, "ignore_eos": True, "stream": True}
    with live.http.stream("POST", "/v1/completions", json=request):
        eventually(lambda: live.status("base")["engine"].get("running") == 1)
    eventually(lambda: live.status("base")["engine"]["running"] == 0, timeout=20)


def test_with_allow_anonymous_it_answers_addresses_and_no_other_site(live):
    sites = {}, {"Origin": live.url}, {"Host": "rebound.example"}, {"Origin": "https://other.example"}
    assert [live.http.get("/v1/models", headers=each).status_code for each in sites] == [200, 200, 400, 403]


def test_the_proxy_and_its_replacement_have_the_limits_of_roundhouse_serve(live):
    def status(path, **options):
        """Ask on a new connection, as one that is older than the ingress has no limits."""
        with suppress(httpx.TransportError):
            return httpx.get(live.url + path, timeout=60, trust_env=False, **options).status_code

    def check_head_limits():
        eventually(lambda: (status("/-/routes"), status("/health")) == (404, 200), timeout=200, pause=0.5)
        assert status("/health", headers={"A": "a" * 2**18}) == 431
        assert status("/v1/models", headers={"X-Request-Id": b"\xff\xfe"}) == 200

    check_head_limits()
    assert live.http.post("/v1/completions", content=b" " * 2**21).status_code == 413
    [proxy] = [process for process in live.processes() if "ProxyActor" in title(process)]
    proxy.kill()
    eventually(lambda: not proxy.is_running())
    check_head_limits()


def test_an_open_stream_finishes_after_ctrl_c(live):
    request = {"model": "base", "prompt": "Hi", "max_tokens": 200, "ignore_eos": True, "stream": True}
    [generator] = live.replicas("base")
    with live.http.stream("POST", "/v1/completions", json=request) as stream:
        next(lines := stream.iter_lines())
        generator.suspend()  # so that the stream is still open when Serve begins to shut down
        try:
            live.process.send_signal(signal.SIGINT)
            log = next(live.folder.glob("ray/session_latest/logs/serve/controller_[0-9]*.log"))
            eventually(lambda: "Controller shutdown started" in log.read_text())
        finally:
            generator.resume()
        assert list(filter(None, lines))[-1] == "data: [DONE]"
    live.process.wait(120)
