"""text-embeddings-inference's and Cohere's shapes. tests/e2e has their real clients."""

import base64
import math
import struct

import cohere
import pytest


def sigmoid(logit):
    return pytest.approx(1 / (1 + math.exp(-logit)))


@pytest.mark.parametrize("route", ["/embed", "/", "/invocations"])
def test_embed(client, backend, route):
    options = {"truncate": True, "truncation_direction": "Left", "normalize": False, "prompt_name": "query"}
    assert client.post(route, json={"inputs": "a"} | options).json() == [pytest.approx([0.6, 0.8])]
    [request] = backend.requests
    assert (request.truncate, request.truncate_left, request.normalize) == (True, True, False)


def test_rerank_gives_probabilities_or_logits_and_takes_vllms_shape_too(client):
    body = {"query": "q", "texts": ["a", "abc"]}
    assert client.post("/rerank", json=body).json() == [
        {"index": 1, "score": sigmoid(3)},
        {"index": 0, "score": sigmoid(1)},
    ]
    best, _ = client.post("/rerank", json=body | {"raw_scores": True, "return_text": True}).json()
    assert best == {"index": 1, "score": 3, "text": "abc"}
    assert client.post("/rerank", json={"query": "q", "documents": ["a"]}).json()["results"][0]["index"] == 0


def test_coheres_scores_are_probabilities(client, backend):
    body = {"model": "rank", "query": "q", "documents": ["a", "abc"], "top_n": 1, "max_tokens_per_doc": 9}
    assert client.post("/v2/rerank", json=body).json()["results"] == [
        {"index": 1, "relevance_score": sigmoid(3)}
    ]
    assert (backend.requests[0].truncate, backend.requests[0].max_document_tokens) == (True, 9)


def test_predict_tells_a_text_a_pair_and_a_batch_apart(client):
    def predict(inputs):
        return client.post("/predict", json={"inputs": inputs}).json()

    labels = [{"score": pytest.approx(0.9), "label": "other"}, {"score": pytest.approx(0.1), "label": "数据"}]
    assert predict("other") == predict(["other"]) == labels
    assert predict([["other"], ["other"]]) == [labels, labels]
    assert predict(["q", "ab"]) == [{"score": sigmoid(2), "label": "LABEL_0"}]
    assert [each[0]["score"] for each in predict([["q", "a"], ["r", "ab"]])] == [sigmoid(1), sigmoid(2)]
    assert predict([["a"], ["a", "b"]])["error_type"] == "Validation"


def test_info(client):
    info = client.get("/info").json()
    assert (info["model_id"], info["max_input_length"], list(info["model_type"])) == (
        "org/embedder",
        64,
        ["embedding"],
    )
    assert list(client.get("/info?model=rank").json()["model_type"]) == ["reranker"]
    assert client.get("/info?model=chat").status_code == 400


def test_coheres_input_type_chooses_the_prompt(client, backend):
    body = {"texts": ["a"], "input_type": "search_query", "truncate": "START", "embedding_types": ["base64"]}
    [vector] = client.post("/v2/embed", json=body).json()["embeddings"]["base64"]
    assert struct.unpack("<2f", base64.b64decode(vector)) == pytest.approx((0.6, 0.8))
    [request] = backend.requests
    assert (request.prompt_name, request.truncate, request.truncate_left) == ("query", True, True)


@pytest.mark.filterwarnings("ignore:You should not use the 'timeout'")
def test_coheres_first_client(client, backend):
    sdk = cohere.Client("none", base_url=str(client.base_url), httpx_client=client, timeout=60)
    ranked = sdk.rerank(query="q", documents=["a", {"text": "abc"}], return_documents=True).results
    assert [(each.document.text, each.relevance_score) for each in ranked] == [
        ("abc", sigmoid(3)),
        ("a", sigmoid(1)),
    ]
    assert backend.requests[0].truncate
    assert client.post("/v1/rerank", json={"query": "q", "documents": ["abc"]}).json()["results"] == [
        {"index": 0, "relevance_score": 3}
    ]
    reply = sdk.embed(texts=["a"] * 100, input_type="search_query")
    assert (reply.embeddings, reply.meta.billed_units.input_tokens) == ([pytest.approx([0.6, 0.8])] * 100, 14)
    packed = sdk.embed(texts=["a"], embedding_types=["binary", "ubinary"]).embeddings
    assert (packed.binary, packed.ubinary) == ([[64]], [[192]])


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/rerank", {"query": "q", "texts": ["a", "abc"]}),
        ("/predict", {"inputs": [["q", "a"]]}),
        ("/predict", {"inputs": [["other"], ["a"]]}),
        ("/predict", {"inputs": ["q", "a"], "model": "rank", "raw_scores": True}),
        ("/predict", {"inputs": "other", "model": "auto"}),
        ("/embed", {"inputs": [[1, 2]]}),
        ("/similarity", {"inputs": {"source_sentence": "a", "sentences": ["b"]}}),
    ],
    ids=str,
)
def test_the_bare_url_takes_each_routes_body(client, route, body):
    assert client.post("/", json=body).json() == client.post(route, json=body).raise_for_status().json()
    assert client.post("/", json=body | {"truncate": 3}).json()["error"].startswith("'truncate'")


def test_similarity_takes_parameters_and_embeddings_needs_no_version(client, backend):
    parameters = {"prompt_name": "query", "truncate": True, "truncation_direction": "Left"}
    client.post(
        "/similarity", json={"inputs": {"source_sentence": "a", "sentences": ["b"]}, "parameters": parameters}
    )
    [request] = backend.requests
    assert (request.prompt_name, request.truncate, request.truncate_left) == ("query", True, True)
    assert client.post("/embeddings", json={"input": "a"}).json()["data"][0]["index"] == 0


def test_the_bare_url_classifies_on_a_server_without_an_embedder(client, monkeypatch):
    monkeypatch.setattr(
        type(client.app.state.gateway.view),
        "first_of_kind",
        lambda _, kind, sparse: {"router": "auto"}.get(kind),
    )
    assert client.post("/", json={"inputs": "other"}).json()[0]["label"] == "other"
