"""Adapters and heads on one encoder, against PEFT, sentence-transformers and scikit-learn."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.tree import DecisionTreeClassifier
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

from app.encoders.router import storage
from app.errors import InvalidRequest, LoadError
from app.messages import ClassifyPairsRequest, ClassifyRequest, RerankRequest
from app.sources.adapter_files import adapter_digest, adapter_fingerprint, read_kind
from tests.encoders import test_classifier, test_reranker, training
from tests.encoders.adapters import perturb, save_peft, save_setfit, serve
from tests.encoders.embedding import FAMILIES, TEXTS, ask, embed, load

CLASSIFY = ClassifyRequest(None, TEXTS)
EMBED = ask(TEXTS, normalize=False)


@torch.inference_mode()
def outputs(model, base, *first):
    """What a transformers model gives each text alone."""
    tokenizer = AutoTokenizer.from_pretrained(base)
    rows = [tokenizer(*([each] for each in (*first, text)), return_tensors="pt") for text in TEXTS]
    takes_types = hasattr(model.config, "type_vocab_size")
    return [model(**row) if takes_types else model(input_ids=row["input_ids"]) for row in rows]


def logits(model, base, *first):
    return torch.cat([each.logits for each in outputs(model, base, *first)])


def mean_vectors(model, base):
    return torch.cat([each.last_hidden_state.mean(dim=1) for each in outputs(model, base)])


def passes_of(model, monkeypatch):
    """Record how many sequences each forward pass has."""
    sizes, backbone = [], model._native.backbone
    run = backbone.hidden_states
    monkeypatch.setattr(backbone, "hidden_states", lambda batch: sizes.append(len(batch.rows)) or run(batch))
    return sizes


@pytest.mark.parametrize("architecture", FAMILIES)
def test_classifiers_and_embedders_share_a_pass_with_their_base(tiny, tmp_path, monkeypatch, architecture):
    base = tiny(architecture, AutoModelForSequenceClassification, **FAMILIES[architecture])
    classifier, tuned = save_peft(tmp_path / "a", base, labels=5), save_peft(tmp_path / "b", base, seed=1)
    model = load(base)
    asked = (tmp_path / "a", CLASSIFY), (None, EMBED), (tmp_path / "b", EMBED)
    serve(model, *asked)
    sizes = passes_of(model, monkeypatch)
    labels, plain, vectors = serve(model, *asked)
    assert sizes == [3 * len(TEXTS)]
    np.testing.assert_allclose(labels.logits, logits(classifier, base), atol=2e-4)
    np.testing.assert_allclose(vectors.vectors, mean_vectors(tuned, base), atol=2e-4)
    np.testing.assert_array_equal(plain.vectors, embed(model, TEXTS, normalize=False).vectors)
    assert labels.labels == tuple(f"LABEL_{index}" for index in range(5))
    assert vectors.fingerprint == adapter_fingerprint(plain.fingerprint, adapter_digest(tmp_path / "b"))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["query", "dense"], "use_dora": True},
        {"target_modules": r"bert\.encoder\.layer\.1\..*value", "bias": "all", "use_rslora": True},
        {"target_modules": ["word_embeddings", "key"], "modules_to_save": ["pooler", "LayerNorm"]},
        {"lora_bias": True, "rank_pattern": {"pooler.dense": 2}},
    ],
    ids=str,
)
def test_pefts_other_settings_on_texts_and_pairs(tiny, tmp_path, options):
    adapted = save_peft(tmp_path / "nli", base := tiny(), labels=3, **options)
    names = ("entailment", "neutral", "contradiction")
    (tmp_path / "nli" / "config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))
    pairs = ClassifyPairsRequest(None, [("a cat", text) for text in TEXTS])
    single, paired = serve(
        load(base, arithmetic="exact"), (tmp_path / "nli", CLASSIFY), (tmp_path / "nli", pairs)
    )
    np.testing.assert_allclose(single.probs, logits(adapted, base).softmax(dim=1), atol=1e-4)
    np.testing.assert_allclose(paired.logits, logits(adapted, base, "a cat"), atol=2e-4)
    assert paired.labels == names


def test_a_sentence_transformers_adapter_has_its_own_pooling_and_prompts(tiny, tmp_path):
    modules = [Transformer(str(base := tiny())), Pooling(24, "cls"), Dense(24, 7)]
    oracle = SentenceTransformer(modules=modules, device="cpu", prompts={"query": "find: "})
    oracle.add_adapter(LoraConfig(task_type="FEATURE_EXTRACTION", target_modules=["query", "dense"]))
    perturb(oracle).save(str(folder := tmp_path / "tuned"), create_model_card=False)
    query, model = ask(TEXTS, prompt_name="query", normalize=False), load(base)
    for [result] in (serve(model, (folder, query)), serve(load(folder), (None, query))):
        np.testing.assert_allclose(result.vectors, oracle.encode_query(TEXTS), atol=1e-4)
    assert model.adapters.nbytes < 2 * (folder / "adapter_model.safetensors").stat().st_size + 20_000


def test_a_cross_encoders_adapter_reranks_on_any_kind_of_base(tiny, tmp_path):
    base = tiny(auto=AutoModelForSequenceClassification, num_labels=1)
    oracle, request = CrossEncoder(str(base), device="cpu"), RerankRequest(None, "a cat", TEXTS)
    oracle.add_adapter(
        LoraConfig(task_type="SEQ_CLS", target_modules=["query"], modules_to_save=["classifier"])
    )
    perturb(oracle).save(str(folder := tmp_path / "tuned"), create_model_card=False)
    assert read_kind(folder) == "reranker"
    hosts = load(base), test_reranker.load(base), test_classifier.load(base)
    for [result] in [
        *(serve(host, (folder, request)) for host in hosts),
        serve(test_reranker.load(folder), (None, request)),
    ]:
        np.testing.assert_allclose(result.scores, oracle.predict(request.pairs), atol=1e-4)


def test_a_classifiers_adapter_is_a_routers_source(tiny, tmp_path):
    adapted = save_peft(tmp_path / "a", base := tiny(), labels=3)
    router = test_classifier.load(
        tmp_path / "a", arithmetic="exact", routes={"LABEL_2": "sql"}, default="chat"
    )
    np.testing.assert_allclose(
        test_classifier.classify(router, TEXTS).logits, logits(adapted, base), atol=2e-4
    )
    tiny(seed=1).joinpath("model.safetensors").replace(base / "model.safetensors")
    assert (
        test_classifier.load(tmp_path / "a", arithmetic="exact").info.fingerprint != router.info.fingerprint
    )


def test_setfit_heads_share_one_pass_over_a_text(tiny, tmp_path, monkeypatch):
    vectors = SentenceTransformer(str(base := tiny()), device="cpu").encode(TEXTS)
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    heads = {
        "three": (LogisticRegression().fit(vectors, [0, 1, 2, 0, 1, 2]), {"labels": ["a", "b", "c"]}),
        "two": (
            LogisticRegression().fit(units, np.array([*"xyxyxy"], object)),
            {"normalize_embeddings": True},
        ),
        "several": (OneVsRestClassifier(LogisticRegression()).fit(vectors, np.eye(6, 2, dtype=int)), {}),
    }
    folders = [save_setfit(tmp_path / name, base, head, **config) for name, (head, config) in heads.items()]
    model, asked = load(base), [*((folder, CLASSIFY) for folder in folders), (None, EMBED)]
    serve(model, *asked)
    sizes = passes_of(model, monkeypatch)
    *results, _ = serve(model, *asked)
    assert sizes == [len(TEXTS)]
    assert [result.labels for result in results] == [("a", "b", "c"), ("x", "y"), ("0", "1")]
    for result, (head, config) in zip(results, heads.values(), strict=True):
        expected = head.predict_proba(units if config.get("normalize_embeddings") else vectors)
        np.testing.assert_allclose(result.probs, expected, atol=1e-4)
    assert model.adapters.nbytes < 20_000

    [error] = serve(load(tiny(seed=1)), (folders[0], CLASSIFY))
    assert "needs a router of its own" in error.message
    alone = test_classifier.classify(test_classifier.load(folders[0], arithmetic="exact"), TEXTS)
    np.testing.assert_allclose(alone.probs, results[0].probs, atol=1e-6)


def test_trained_routers_are_adapters_of_their_encoder(tiny, tmp_path):
    rows = [
        {"text": f"{word} {n}", "label": word, "history": str(n % 3)}
        for word in ("cat", "dog")
        for n in range(10)
    ]
    examples, base = training.write(tmp_path / "rows.jsonl", rows), tiny()
    training.train(examples, base, head := tmp_path / "head")
    training.train(
        examples, base, lora := tmp_path / "lora", "--lora", "4", "--layers", "1", "--learning-rate", "0.1"
    )
    assert [path.name for path in lora.rglob("*model.safetensors")] == ["adapter_model.safetensors"]

    request, model = ClassifyRequest(None, TEXTS[:5], history="2"), load(base)
    results = serve(model, (head, request), (lora, request))
    for folder, result in zip((head, lora), results, strict=True):
        encoder, (trained, threshold) = (
            SentenceTransformer(str(folder / "encoder")),
            storage.read_head(folder),
        )
        vectors = np.stack([encoder.encode([text, "2"]) for text in request.texts])
        expected = trained.for_serving().probabilities(vectors, np.empty((5, 0), np.float32))
        np.testing.assert_allclose(result.probs, expected, atol=1e-3)
        [alone] = serve(training.load(folder, buckets=[64], arithmetic="exact"), (None, request))
        np.testing.assert_allclose(alone.probs, expected, atol=1e-3)
        assert result.min_confidence == threshold
    assert abs(encoder.encode(TEXTS) - SentenceTransformer(str(base)).encode(TEXTS)).max() > 0.01
    with pytest.raises(LoadError, match="needs the original encoder"):
        training.train(examples, lora, lora, "--lora")


def test_a_setfit_pickle_runs_no_code(tiny, tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    model = load(base := tiny())
    tree = save_setfit(tmp_path / "tree", base, DecisionTreeClassifier().fit([[0], [1]], [0, 1]))
    (shutil.copytree(tree, tmp_path / "code") / "model_head.pkl").write_bytes(pickle.dumps(Writes()))
    errors = serve(model, (tree, CLASSIFY), (tmp_path / "code", CLASSIFY))
    assert ([type(error) for error in errors], (tmp_path / "written").exists()) == ([LoadError] * 2, False)


def test_an_adapter_that_cannot_be_served_exactly_fails_alone(tiny, tmp_path):
    base = tiny(auto=AutoModelForMaskedLM)  # which has no pooler
    save_peft(tmp_path / "pooler", base, labels=2, target_modules=["query"])
    save_peft(tmp_path / "other", tiny(seed=1))
    save_peft(tmp_path / "positions", base, target_modules=["position_embeddings", "query"])
    save_peft(tmp_path / "tokens", base, task_type="TOKEN_CLS")
    save_peft(tmp_path / "good", base)
    causes = {
        "pooler": "trained on random ones",
        "other": "It was trained on",
        "positions": "would go unused: embeddings.position_embeddings",
        "tokens": "task_type: TOKEN_CLS",
    }
    asked = [(tmp_path / name, CLASSIFY) for name in (*causes, "good")]
    *errors, wrong_route, good = serve(load(base), *asked, (tmp_path / "good", EMBED))
    for error, cause in zip(errors, causes.values(), strict=True):
        assert (type(error), cause in error.message) == (LoadError, True), error.message
    assert (type(wrong_route), good.vectors.shape) == (InvalidRequest, (len(TEXTS), 24))


def test_a_base_on_another_runtime_takes_adapters_only_while_its_files_stay(tiny, tmp_path):
    tuned = save_peft(tmp_path / "a", base := tiny())
    first, second = load(base, runtime="eager"), load(base, runtime="eager")
    [result] = serve(first, (tmp_path / "a", EMBED))
    np.testing.assert_allclose(result.vectors, mean_vectors(tuned, base), atol=2e-4)
    tiny(seed=1).joinpath("model.safetensors").replace(base / "model.safetensors")
    assert "have changed since" in serve(second, (tmp_path / "a", EMBED))[0].message
    assert "does not run on our kernels" in serve(load(tiny("albert")), (tmp_path / "a", EMBED))[0].message


def test_a_batch_may_use_more_adapters_than_the_cache_holds(tiny, tmp_path):
    tuned = [save_peft(tmp_path / str(seed), base := tiny(), seed=seed) for seed in range(3)]
    model = load(base, adapter_cache_gb=60_000 / 2**30)
    results = serve(model, *((tmp_path / str(seed), EMBED) for seed in range(3)))
    for result, oracle in zip(results, tuned, strict=True):
        np.testing.assert_allclose(result.vectors, mean_vectors(oracle, base), atol=2e-4)
    assert model.adapters.stats()["adapter_evictions"]
