"""SPLADE, NLI, regression, and language models that rerank, against the libraries that train them."""

import numpy as np
import pytest
import torch
from sentence_transformers import SparseEncoder
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    pipeline,
)

from app.errors import ContextLengthExceeded, InvalidRequest, LoadError
from app.messages import ClassifyPairsRequest, ClassifyRequest, RerankRequest, SparseEmbedRequest
from tests.checkpoints import save_decoder
from tests.encoders import test_classifier, test_reranker
from tests.encoders.adapters import save_language_reranker, serve
from tests.encoders.embedding import FAMILIES, TEXTS, ask, load

RERANK = RerankRequest(None, "Where is the shed?", TEXTS[:5])


@pytest.mark.parametrize("architecture", ["bert", "distilbert", "roberta", "modernbert"])
def test_splade(tiny, tmp_path, architecture):
    folder = tiny(architecture, AutoModelForMaskedLM, **FAMILIES[architecture])
    oracle = SparseEncoder(str(folder), device="cpu")
    models = [load(folder, pooling="splade")]
    expected = [oracle.encode(TEXTS[:5], convert_to_sparse_tensor=False)]
    if architecture == "bert":
        oracle[1].pooling_strategy, oracle[1].activation_function = "sum", "log1p_relu"
        oracle.save(str(tmp_path / "saved"), create_model_card=False)
        models.append(load(tmp_path / "saved"))
        expected.append(oracle.encode(TEXTS[:5], convert_to_sparse_tensor=False))
    for model, vectors in zip(models, expected, strict=True):
        result, dense = serve(model, (None, SparseEmbedRequest(None, TEXTS[:5])), (None, ask(TEXTS)))
        ours = np.zeros(vectors.shape)
        for row, indices, values in zip(ours, result.indices, result.values, strict=True):
            row[indices] = values
        np.testing.assert_allclose(ours, vectors, atol=5e-4)
        assert (type(dense), "/embed_sparse" in dense.message) == (InvalidRequest, True)


def test_splade_needs_a_language_models_head(tiny):
    with pytest.raises(LoadError, match="needs a masked language model"):
        load(tiny(), pooling="splade")


@pytest.mark.parametrize(
    ("architecture", "loader"),
    [("bert", test_reranker), ("bert", test_classifier), ("albert", test_reranker)],
)
@pytest.mark.parametrize(
    "options", [{"num_labels": 3}, {"num_labels": 2, "problem_type": "regression"}], ids=str
)
def test_texts_and_pairs_get_the_pipelines_scores(tiny, architecture, loader, options):
    folder, texts = tiny(architecture, AutoModelForSequenceClassification, **options), TEXTS[2:5]
    oracle = pipeline("text-classification", str(folder), device="cpu", top_k=None)
    requests = ClassifyRequest(None, texts), ClassifyPairsRequest(None, [("a cat", text) for text in texts])
    inputs = texts, [{"text": "a cat", "text_pair": text} for text in texts]
    results = serve(
        loader.load(folder, runtime="auto" if loader is test_reranker else "eager"),
        *((None, each) for each in requests),
    )
    for result, given in zip(results, inputs, strict=True):
        expected = [
            [each["score"] for each in sorted(row, key=lambda x: x["label"])] for row in oracle(given)
        ]
        np.testing.assert_allclose(result.probs, expected, atol=1e-4)


def test_a_language_model_reranks_with_its_chat_template(tmp_path):
    oracle = save_language_reranker(tmp_path / "saved", tmp_path / "base")
    [result] = serve(test_reranker.load(tmp_path / "saved"), (None, RERANK))
    np.testing.assert_allclose(result.scores, oracle.predict(RERANK.pairs, batch_size=1), atol=1e-4)


def test_qwen3_rerankers_own_prompt_survives_truncation(tmp_path):
    folder = save_decoder(tmp_path, "qwen3", vocab_size=49154)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    oracle, (yes, no) = (
        AutoModelForCausalLM.from_pretrained(folder),
        tokenizer.convert_tokens_to_ids(["yes", "no"]),
    )

    @torch.inference_mode()
    def expected(document):
        prompt = (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
            'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
            "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that answer "
            f"the query\n<Query>: trains\n<Document>: {document}<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )
        logits = oracle(**tokenizer(prompt, return_tensors="pt")).logits[0, -1]
        return float(logits[[yes, no]].softmax(dim=0)[0])

    long = "one two three" + " and" * 500
    whole, cut, short, refused = serve(
        test_reranker.load(folder, max_length=120),
        (None, RerankRequest(None, "trains", ["A {shed}."])),
        (None, RerankRequest(None, "trains", [long], truncate=True)),
        (None, RerankRequest(None, "trains", [long], max_document_tokens=2)),
        (None, RerankRequest(None, "trains", [long])),
    )
    assert (cut.truncated, 118 <= cut.tokens <= 120, type(refused)) == (1, True, ContextLengthExceeded)
    kept = "one two three" + " and" * (cut.tokens - short.tokens - 1)
    scores = [each.scores[0] for each in (whole, cut, short)]
    np.testing.assert_allclose(scores, list(map(expected, ["A {shed}.", kept, "one two"])), atol=1e-4)
