import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Router, Transformer

from tests.encoders.embedding import TEXTS, ask, embed, load

PROMPTS = {"query": "find me a text on this: ", "document": "passage: ", "topic": "the topic of "}
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def saved(folder, modules, **options):
    oracle = SentenceTransformer(modules=modules, device="cpu", **options)
    oracle.save(str(folder), create_model_card=False)
    return load(folder), oracle


@pytest.mark.parametrize(
    ("architecture", "include_prompt", "runtime"),
    [("bert", True, "packed"), ("bert", False, "packed"), ("albert", False, "padded")],
)
def test_prompts_of_every_name_in_one_batch(tiny, tmp_path, architecture, include_prompt, runtime):
    modules = [Transformer(str(tiny(architecture))), Pooling(24, MODES, include_prompt=include_prompt)]
    embedder, oracle = saved(tmp_path / "model", modules, prompts=PROMPTS, default_prompt_name="topic")
    texts = TEXTS[:5]
    expected = {
        None: oracle.encode(texts),
        "query": oracle.encode_query(texts),
        "document": oracle.encode_document(texts),
        "topic": oracle.encode(texts, prompt_name="topic"),
    }
    outcomes = embedder.encode([ask(texts, prompt_name=name, normalize=False) for name in expected])
    np.testing.assert_allclose([outcome.vectors for outcome in outcomes], list(expected.values()), atol=1e-4)
    assert embedder.info.runtime == runtime

    unknown = embed(embedder, texts, prompt_name="qeury")
    assert (unknown.param, "['document', 'query', 'topic']" in unknown.message) == ("prompt_name", True)
    assert "Token ids" in embed(embedder, [[101, 102]], prompt_name="query").message


def test_queries_with_their_own_length_and_dense_layer(tiny, tmp_path):
    branches = Router.for_query_document([Dense(24, 7)], [Dense(24, 7)])
    modules = [Transformer(str(tiny()), query_length=6), Pooling(24), branches]
    embedder, oracle = saved(
        tmp_path / "model", modules, prompts={"topic": "on "}, default_prompt_name="topic"
    )
    for name, encode in [("query", oracle.encode_query), ("document", oracle.encode_document)]:
        vectors = embed(embedder, TEXTS, prompt_name=name, truncate=True, normalize=False).vectors
        np.testing.assert_allclose(vectors, encode(TEXTS), atol=1e-4)
