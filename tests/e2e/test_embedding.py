from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from tests.servers import MINILM, eventually

ROUNDING = 7e-4  # of 12-bit weights. Within this in each of 384 values, the cosine is over 0.9999.


@pytest.fixture(scope="module")
def oracle():
    return SentenceTransformer(MINILM, device="cpu")


def embed(server, texts, **options):
    return server.http.post("/v1/embeddings", json={"model": "embed", "input": texts, **options})


def test_the_official_client_gets_the_vectors_of_sentence_transformers(server, oracle):
    texts = ["A train leaves the shed.", "东京"]
    reply = server.openai.embeddings.create(model="embed", input=texts)
    np.testing.assert_allclose([item.embedding for item in reply.data], oracle.encode(texts), atol=ROUNDING)


def test_in_a_crowd_each_request_gets_its_own_answer_or_its_own_error(server, oracle):
    texts = [f"This is text number {number}." if number % 8 else "long " * 400 for number in range(48)]
    with ThreadPoolExecutor(len(texts)) as pool:
        replies = list(pool.map(lambda text: embed(server, text), texts))

    for text, reply, expected in zip(texts, replies, oracle.encode(texts), strict=True):
        if text.startswith("long"):
            assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
        else:
            np.testing.assert_allclose(reply.json()["data"][0]["embedding"], expected, atol=ROUNDING)


@pytest.mark.slow
def test_a_small_request_overtakes_a_bulk_one_whose_reply_is_over_4_mib(server):
    texts = [f"Bulk text number {number} of many." for number in range(3000)]
    with ThreadPoolExecutor() as pool:
        bulk = pool.submit(embed, server, texts, encoding_format="base64")
        eventually(lambda: server.status("embed")["running"] == 1)
        assert embed(server, "small").status_code == 200
        assert server.status("embed")["running"] == 1
    assert len(bulk.result().json()["data"]) == 3000


def test_embed_and_similarity_default_to_the_embedder_and_cut_long_texts(server, oracle):
    texts = ["a locomotive", "a steam engine", "soup " * 400]
    vectors = oracle.encode(texts)
    embedded = server.http.post("/embed", json={"texts": texts}).json()
    similar = server.http.post("/similarity", json={"query": texts[0], "documents": texts[1:]}).json()

    np.testing.assert_allclose(embedded["embeddings"], vectors, atol=ROUNDING)
    np.testing.assert_allclose(similar["scores"], vectors[1:] @ vectors[0], atol=ROUNDING)
    assert (embedded["dim"], embedded["count"], embedded["truncated"], similar["truncated"]) == (384, 3, 1, 1)
