import base64
import struct

import pytest


def embed(client, **body):
    return client.post("/v1/embeddings", json={"model": "embed", "input": "a"} | body)


@pytest.mark.parametrize(
    ("given", "inputs"),
    [("a", ["a"]), (["a", "b"], ["a", "b"]), ([1, 2], [[1, 2]]), ([[1], [2]], [[1], [2]])],
)
def test_input_is_text_or_token_ids_alone_or_in_a_list(client, backend, given, inputs):
    assert len(embed(client, input=given).json()["data"]) == len(inputs)
    assert backend.requests[0].inputs == inputs


def test_base64_is_little_endian_float32(client):
    [item] = embed(client, encoding_format="base64", dimensions=2).json()["data"]
    assert base64.b64decode(item["embedding"]) == struct.pack("<2f", 0.6, 0.8)


@pytest.mark.parametrize("body", [{"input": []}, {"input": ["a", 1]}, {"dimensions": 0}, {"model": "sql"}])
def test_what_cannot_be_honoured_is_refused_by_name(client, body):
    response = embed(client, **body)
    assert (response.status_code, response.json()["error"]["param"].split(".")[0]) == (400, *body)


def test_the_plain_routes_answer_errors_as_text(client):
    assert client.post("/embed", json={}).json() == {
        "error": "'texts': Field required.",
        "error_type": "Validation",
    }
    response = client.post("/similarity", json={"query": "a", "documents": ["b"], "model": "nope"})
    assert response.status_code == 404
    assert response.json()["error"].startswith("There is no model 'nope'.")
