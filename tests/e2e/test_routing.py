"""A trained router before remote models that the shared server has; a reranker; a custom embedder."""

import json
import socket
import subprocess

import anthropic
import cohere
import huggingface_hub
import numpy as np
import openai
import pytest
from sentence_transformers import CrossEncoder

from tests.e2e.lessons import ANSWER, CITIES, QUESTION, SCHEMA, THOUGHT, WEATHER
from tests.servers import BIN, MINILM, ROOT, serve_file, shipped, start_server

pytestmark = pytest.mark.slow

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ADMIN = {"Authorization": "Bearer admin"}
TOOL = {
    "type": "function",
    "function": {"name": "weather", "description": WEATHER.description, "parameters": SCHEMA},
}


def roundhouse(*arguments):
    subprocess.run([BIN / "roundhouse", *arguments], cwd=ROOT, check=True, capture_output=True)


@pytest.fixture(scope="module")
def front(server, tmp_path_factory):
    """The router's choice hangs on a feature alone."""
    folder = tmp_path_factory.mktemp("front")
    rows = [
        {"text": f"Question {n // 2}", "label": ("quick", "deep")[n % 2], "features": [n % 2 + n / 1000]}
        for n in range(80)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    roundhouse("train-router", folder / "rows.jsonl", "--source", MINILM, "--out", folder / "router")
    projected = shipped("examples/projected_embedder.yaml")["applications"][0]["args"]["models"]["projected"]
    projected["checkpoint"] = str(folder / "head.pt")
    options = ["--args", json.dumps(projected["factory_args"]), "--prefix", "head", "--int8"]
    roundhouse("write-checkpoint", projected["factory"], *options, "--out", projected["checkpoint"])

    far = {"kind": "remote", "base_url": f"{server.url}/v1", "api_key_env": "FAR_KEY"}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        deep = {"model": "gone", "fallbacks": ["far"], "params": {"max_tokens": 3, "temperature": 0}}
        models = {
            "far": far | {"model": "taught"},
            "gone": far | {"model": "x", "base_url": f"http://127.0.0.1:{closed.getsockname()[1]}/v1"},
            "auto": {
                "kind": "router",
                "source": str(folder / "router"),
                "routes": {"deep": deep},
                "default": "far",
            },
            "rank": {"kind": "reranker", "source": RERANKER, "arithmetic": "exact"},
            "projected": projected,
        }
        with start_server(serve_file(models), FAR_KEY="secret", ROUNDHOUSE_ADMIN_KEY="admin") as front:
            yield front


def routed(front, feature, **options):
    body = {"model": "auto", "messages": [QUESTION], "router_features": [feature]} | options
    return front.http.post("/v1/chat/completions", json=body).raise_for_status()


def test_a_remote_model_thinks_calls_tools_and_counts_like_a_local_one(front, server):
    asked = {"messages": [QUESTION], "tools": [TOOL], "temperature": 0, "logprobs": True}
    direct = server.openai.chat.completions.create(model="taught", **asked)
    passed = front.openai.chat.completions.create(model="far", **asked)
    message = passed.choices[0].message
    assert (message.reasoning_content, passed.choices[0].finish_reason) == (THOUGHT, "tool_calls")
    assert [json.loads(call.function.arguments)["city"] for call in message.tool_calls] == list(CITIES)
    assert (passed.usage.total_tokens, passed.system_fingerprint) == (direct.usage.total_tokens, None)
    assert len(passed.choices[0].logprobs.content) == len(direct.choices[0].logprobs.content)

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": sky}
        for call, sky in zip(message.tool_calls, CITIES.values(), strict=True)
    ]
    asked["messages"] = [QUESTION, message, *results]
    chunks = front.openai.chat.completions.create(model="far", stream=True, **asked)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    with anthropic.Anthropic(base_url=front.url, api_key="none") as claude:
        assert claude.messages.create(model="far", messages=[QUESTION], max_tokens=2).usage.output_tokens == 2


def test_a_remote_models_errors_are_passed_on(front):
    with pytest.raises(openai.BadRequestError, match="32768") as caught:
        front.openai.completions.create(model="far", prompt="word " * 40000, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match="cannot be pinned"):
        front.openai.completions.create(
            model="far", prompt="Hi", extra_headers={"X-Model-Fingerprint": "abc"}
        )


def test_a_feature_picks_the_route_with_its_parameters_and_its_fallback(front):
    quick, deep = routed(front, 0, max_tokens=1), routed(front, 1)
    assert (quick.headers["X-Route-Label"], "X-Route-Fallback" in quick.headers) == ("quick", False)
    assert (deep.headers["X-Route-Label"], deep.headers["X-Route-Fallback"]) == ("deep", "gone")
    assert (deep.json()["model"], deep.json()["usage"]["completion_tokens"]) == ("far", 3)
    assert front.status("auto")["runtime"] == "onnx"


def test_routes_change_without_a_restart_and_a_router_that_is_down_routes_nothing(front):
    change = {"routes": {"quick": {"model": "far", "params": {"max_tokens": 2}}}, "min_confidence": 0}
    front.http.patch("/v1/routers/auto", json=change, headers=ADMIN).raise_for_status()
    assert routed(front, 0).json()["usage"]["completion_tokens"] == 2
    assert (
        front.http.patch("/v1/routers/auto", json={"routes": {"quik": "far"}}, headers=ADMIN).status_code
        == 400
    )

    front.http.post("/v1/unload_model", json={"model": "auto"}, headers=ADMIN).raise_for_status()
    refused = front.http.post("/v1/chat/completions", json={"model": "auto", "messages": [QUESTION]})
    assert (refused.status_code, "'auto' was unloaded" in refused.text) == (503, True)


def test_reranking_equals_the_cross_encoder(front):
    query, documents = "Where do trains turn?", ["Cats sleep a lot.", "Engines turn on a turntable.", "Rain."]
    theirs = CrossEncoder(RERANKER).predict([(query, document) for document in documents])
    results = front.http.post(
        "/v1/rerank", json={"model": "rank", "query": query, "documents": documents}
    ).json()
    assert [result["index"] for result in results["results"]] == np.argsort(-theirs).tolist()
    assert [result["relevance_score"] for result in results["results"]] == pytest.approx(
        sorted(theirs)[::-1], abs=1e-3
    )


def test_a_custom_module_embeds(front):
    whole, short = (
        np.array(front.openai.embeddings.create(model="projected", input="Hi", **options).data[0].embedding)
        for options in ({}, {"dimensions": 8})
    )
    assert len(whole) == 128
    assert short == pytest.approx(whole[:8] / np.linalg.norm(whole[:8]), abs=1e-5)


def test_coheres_client_reranks_and_embeds(front):
    client, documents = (
        cohere.ClientV2("none", base_url=front.url),
        ["Cats sleep.", "Locomotives pull trains."],
    )
    [best] = client.rerank(model="rank", query="What pulls trains?", documents=documents, top_n=1).results
    assert best.index == 1
    assert 0.5 < best.relevance_score < 1

    vectors = client.embed(model="projected", texts=documents, input_type="search_document").embeddings.float_
    expected = front.http.post("/embed", json={"texts": documents}).json()["embeddings"]
    np.testing.assert_allclose(vectors, expected, atol=1e-5)

    older = cohere.Client("none", base_url=front.url)
    [same] = older.rerank(model="rank", query="What pulls trains?", documents=documents, top_n=1).results
    assert same.relevance_score == pytest.approx(best.relevance_score, abs=1e-5)
    np.testing.assert_allclose(
        older.embed(model="projected", texts=documents).embeddings, expected, atol=1e-5
    )


def test_hugging_faces_client_embeds_and_compares(front, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)  # which also blocks loopback
    client, texts = huggingface_hub.InferenceClient(front.url, token="none"), ["A cat.", "A train."]
    vectors = client.feature_extraction(texts)
    np.testing.assert_allclose(
        vectors, front.http.post("/embed", json={"texts": texts}).json()["embeddings"], atol=1e-5
    )
    np.testing.assert_allclose(client.sentence_similarity(texts[0], texts), vectors @ vectors[0], atol=1e-5)
