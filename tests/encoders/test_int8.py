"""Encoders with int8 weights, against the same models in float32."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from app.config import RerankerConfig, RouterConfig
from app.encoders.classifier import Classifier
from app.encoders.reranker import Reranker
from app.errors import LoadError
from app.messages import ClassifyRequest, RerankRequest, Target
from app.sources import fetch
from tests.encoders.embedding import TEXTS, embed, load

ROUNDINGS = [{"arithmetic": "exact"}, {"arithmetic": "fast", "quantization": "int8"}]


def test_vectors_stay_close_whatever_their_batch_and_thread(minilm):
    exact, rounded = (load(minilm, **options) for options in ROUNDINGS)
    vectors = embed(rounded, TEXTS).vectors
    cosines = np.vecdot(vectors, embed(exact, TEXTS).vectors)
    assert 0.999 < cosines.min() < 1 - 1e-6
    assert rounded.info.fingerprint != exact.info.fingerprint

    with ThreadPoolExecutor(3) as pool:
        alone = np.concatenate(
            [each.vectors for each in pool.map(lambda text: embed(rounded, [text]), TEXTS)]
        )
    np.testing.assert_array_equal(alone, vectors)


@pytest.mark.slow
def test_a_reranker_and_a_router_keep_their_decisions(sst2):
    marco, place = fetch("cross-encoder/ms-marco-MiniLM-L6-v2"), {"source": "unused", "device": "cpu"}
    rerankers = [Reranker("it", RerankerConfig(**place, **options), marco, 1) for options in ROUNDINGS]
    exact, rounded = (each.encode([RerankRequest(Target("it"), "trains", TEXTS)])[0] for each in rerankers)
    np.testing.assert_allclose(rounded.scores, exact.scores, atol=0.2)
    assert rounded.fingerprint != exact.fingerprint

    routers = [
        Classifier("it", RouterConfig(**place, **o, runtime="eager", buckets=[16]), sst2, 1)
        for o in ROUNDINGS
    ]
    exact, rounded = (each.classify(ClassifyRequest(Target("it"), ["Lovely.", "Dull."])) for each in routers)
    np.testing.assert_allclose(rounded.probs, exact.probs, atol=0.01)
    assert rounded.fingerprint != exact.fingerprint


def test_int8_is_refused_in_half_precision(tiny):
    with pytest.raises(LoadError, match="needs `device: cpu` and float32"):
        load(tiny(), quantization="int8", dtype="bfloat16")
