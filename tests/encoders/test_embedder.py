import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from transformers import AutoTokenizer

from app.config import EmbedderConfig
from app.encoders.embedder import Embedder
from app.errors import ContextLengthExceeded, InvalidRequest, LoadError, ModelFault, ModelIdentityMismatch
from app.messages import EmbedRequest, Target
from app.sources import fetch
from tests.encoders.embedding import FAMILIES, TEXTS, ask, embed, load


def rewrite_weights(folder, change):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.fixture(scope="module")
def embedder(minilm):
    return load(minilm, max_inputs=200)


@pytest.fixture(scope="module")
def oracle(minilm):
    return SentenceTransformer(str(minilm), device="cpu", local_files_only=True)


def test_vectors_match_sentence_transformers(embedder, oracle):
    texts = TEXTS + [f"{'very ' * count}long" for count in range(60, 0, -3)]
    outcomes = embedder.encode([ask(texts[:4]), ask(texts[4:])])
    vectors = np.concatenate([outcome.vectors for outcome in outcomes])
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, oracle.encode(texts), atol=1e-5)
    assert outcomes[0].tokens == sum(map(len, oracle.tokenizer(texts[:4]).input_ids))
    assert (embedder.info.runtime, embedder.info.dim, embedder.info.max_length) == ("packed", 384, 256)


@pytest.mark.parametrize(
    "source",
    [
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
@pytest.mark.slow
def test_other_published_models(source):
    folder, texts = fetch(source), TEXTS[:5]
    oracle = SentenceTransformer(str(folder), device="cpu", local_files_only=True)
    expected = oracle.encode(texts, normalize_embeddings=True)
    embedder = load(folder)
    np.testing.assert_allclose(embed(embedder, texts).vectors, expected, atol=1e-5)
    assert embedder.info.max_length == oracle.max_seq_length


def test_the_default_arithmetic_keeps_the_vectors(minilm, embedder, oracle):
    fast = load(minilm, arithmetic="fast")
    assert np.vecdot(embed(fast, TEXTS).vectors, oracle.encode(TEXTS)).min() > 0.9999
    assert fast.info.fingerprint != embedder.info.fingerprint


def test_the_runtime_can_be_transformers(tiny):
    folder = tiny()
    eager, onnx = load(folder, runtime="eager"), load(folder, runtime="onnx")
    assert (eager.info.runtime, onnx.info.runtime, len(onnx.info.warnings)) == ("padded", "packed", 1)
    np.testing.assert_allclose(embed(eager, TEXTS).vectors, embed(onnx, TEXTS).vectors, atol=1e-5)


def test_dimensions_and_the_prompts_of_a_model_that_has_none(embedder, oracle):
    texts = TEXTS[:3]
    query, document = embedder.encode(
        [ask(texts, prompt_name="query", dimensions=32), ask(texts, prompt_name="document", dimensions=384)]
    )
    expected = oracle.encode_query(texts, truncate_dim=32, normalize_embeddings=True)
    np.testing.assert_allclose(query.vectors, expected, atol=1e-5)
    np.testing.assert_allclose(document.vectors, oracle.encode_document(texts), atol=1e-5)


def test_unnormalised_vectors_skip_the_normalize_module(embedder, oracle):
    expected = SentenceTransformer(modules=[oracle[0], oracle[1]], device="cpu").encode(TEXTS)
    np.testing.assert_allclose(embed(embedder, TEXTS, normalize=False).vectors, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "options", "runtime"),
    [
        *((name, options, "packed") for name, options in FAMILIES.items()),
        ("albert", {}, "padded"),
        ("bert", {"is_decoder": True}, "padded"),
    ],
    ids=str,
)
def test_plain_encoders(tiny, architecture, options, runtime):
    folder = tiny(architecture, **options)
    embedder = load(folder)
    expected = SentenceTransformer(str(folder), device="cpu", local_files_only=True).encode(TEXTS)
    assert embedder.info.runtime == runtime
    np.testing.assert_allclose(embed(embedder, TEXTS, normalize=False).vectors, expected, atol=1e-4)
    assert embed(embedder, ["word " * 200], truncate=True).tokens == embedder.info.max_length


def test_a_dense_layer_and_a_default_prompt(tiny, tmp_path):
    modules = [Transformer(str(tiny())), Pooling(24, "cls", include_prompt=False), Dense(24, 7), Normalize()]
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    oracle = SentenceTransformer(modules=modules, device="cpu", **prompts)
    oracle.save(str(tmp_path / "model"), create_model_card=False)
    vectors = embed(load(tmp_path / "model"), TEXTS).vectors
    np.testing.assert_allclose(vectors, oracle.encode(TEXTS), atol=1e-4)


@pytest.mark.slow
def test_half_precision(minilm, embedder):
    halved = load(minilm, dtype="bfloat16")
    assert np.vecdot(embed(halved, TEXTS[:3]).vectors, embed(embedder, TEXTS[:3]).vectors).min() > 0.99
    assert halved.info.fingerprint != embedder.info.fingerprint


def test_token_ids_give_the_vector_of_their_text(embedder, oracle):
    vectors = embed(embedder, oracle.tokenizer(TEXTS).input_ids).vectors
    np.testing.assert_allclose(vectors, oracle.encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize("repeats", [100, 1_000_000])
def test_truncation_keeps_the_start(embedder, oracle, repeats):
    outcome = embed(embedder, ["short", "First. " + "and so on " * repeats + "Last."], truncate=True)
    np.testing.assert_allclose(outcome.vectors[1], oracle.encode("First. " + "and so on " * 100), atol=1e-5)
    assert (outcome.truncated, outcome.tokens) == (1, 3 + 256)


def test_a_request_overrides_the_configs_truncation(tiny):
    embedder = load(tiny(), max_length=8, truncate=True)
    assert embed(embedder, TEXTS[:1]).tokens == 8
    assert isinstance(embed(embedder, TEXTS[:1], truncate=False), ContextLengthExceeded)


@pytest.mark.parametrize(
    ("bad", "kind", "message"),
    [
        (ask(["ok", "word " * 300]), ContextLengthExceeded, "Input 1 has 302 tokens"),
        (ask(["x" * 10_000_000]), ContextLengthExceeded, "Input 0 has 10000000 characters"),
        (ask(["ok", "\ud83d"]), InvalidRequest, "Input 1 is not valid Unicode"),
        (ask([[101], [101, 30522]]), InvalidRequest, "Input 1 has the token id 30522"),
        (ask([[-1]]), InvalidRequest, "Input 0 has the token id -1"),
        (ask([[9906, 1917]]), InvalidRequest, "check_embedding_ctx_length=False"),  # OpenAI's "Hello world"
        (ask([[]]), InvalidRequest, "Input 0 has no tokens"),
        (ask(["a"], dimensions=385), InvalidRequest, "1 to 384 dimensions, not 385"),
        (ask(["a"], dimensions=0), InvalidRequest, "1 to 384 dimensions, not 0"),
        (ask([]), InvalidRequest, "1 to 200 inputs, not 0"),
        (ask(["a"] * 201), InvalidRequest, "1 to 200 inputs, not 201"),
        (EmbedRequest(Target("other"), ["a"]), ModelIdentityMismatch, "not 'other'"),
        (EmbedRequest(Target("embed", "stale"), ["a"]), ModelIdentityMismatch, "requested stale"),
    ],
)
def test_a_bad_request_fails_alone(embedder, oracle, bad, kind, message):
    before, error, after = embedder.encode([ask(["before"]), bad, ask(["after"])])
    assert type(error) is kind
    assert message in error.message
    vectors = np.concatenate([before.vectors, after.vectors])
    np.testing.assert_allclose(vectors, oracle.encode(["before", "after"]), atol=1e-5)


def test_nan_fails_only_the_request_that_meets_it(tiny, oracle):
    folder = tiny()
    cat = oracle.tokenizer.convert_tokens_to_ids("cat")
    rewrite_weights(
        folder, lambda weights: weights["embeddings.word_embeddings.weight"][cat].fill_(torch.nan)
    )
    fault, healthy = load(folder).encode([ask(["a dog", "a cat"]), ask(["a cow"])])
    assert isinstance(fault, ModelFault)
    assert "input 1" in fault.message
    assert np.isfinite(healthy.vectors).all()


def test_a_small_call_waits_for_one_micro_batch_of_a_bulk_call(embedder, monkeypatch):
    forward, submit = embedder.task.runner.forward, embedder.task.runner.executor.submit
    submitted, release, sizes = Queue(), threading.Event(), []

    def held_forward(rows):
        assert release.wait(60)
        sizes.append(len(rows))
        return forward(rows)

    def announced_submit(*call):
        future = submit(*call)
        submitted.put(future)
        return future

    monkeypatch.setattr(embedder.task.runner, "forward", held_forward)
    monkeypatch.setattr(embedder.task.runner.executor, "submit", announced_submit)
    with ThreadPoolExecutor() as callers:
        for inputs in ([f"{'word ' * 29}{index}" for index in range(64)], ["small"]):
            callers.submit(embed, embedder, inputs)
            submitted.get(timeout=60)
        release.set()
    assert sizes == [16, 1, 16, 16, 16]


def test_the_fingerprint_follows_content_not_place(minilm, embedder, tmp_path):
    copy = shutil.copytree(minilm, tmp_path / "copy")
    assert load(copy).info.fingerprint == embedder.info.fingerprint
    pooling = copy / "1_Pooling" / "config.json"
    pooling.write_text(pooling.read_text().replace('max_tokens": false', 'max_tokens": true'))
    assert load(copy).info.fingerprint != embedder.info.fingerprint


def test_overwriting_the_checkpoint_leaves_a_loaded_model_alone(tiny):
    folder = tiny()
    embedder = load(folder)
    before = embed(embedder, TEXTS).vectors
    (folder / "model.safetensors").write_bytes((tiny(seed=1) / "model.safetensors").read_bytes())
    np.testing.assert_array_equal(embed(embedder, TEXTS).vectors, before)


def test_missing_weights_are_never_made_up(tiny):
    folder = tiny()
    rewrite_weights(folder, lambda weights: weights.pop("pooler.dense.weight"))
    assert load(folder).info.dim == 24
    rewrite_weights(folder, lambda weights: weights.pop("encoder.layer.1.output.dense.weight"))
    with pytest.raises(LoadError, match=r"lacks .*encoder\.layer\.1\.output\.dense\.weight"):
        load(folder)


def test_load_errors_give_the_cause(tiny):
    folder = tiny()
    with pytest.raises(LoadError, match="more than the model's 100 positions"):
        load(folder, max_length=101)
    with pytest.raises(LoadError, match="no room beside the special tokens"):
        load(folder, max_length=2)
    with pytest.raises(LoadError, match="30522 tokens, and the model only 1000"):
        load(tiny(seed=1, vocab_size=1000))
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(LoadError, match="no tokenizer files"):
        load(folder)
    (folder / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(LoadError, match=r"Cannot read .*model\.safetensors"):
        load(folder)


@pytest.mark.slow
def test_concurrent_callers_get_the_vectors_that_they_get_alone(minilm):
    embedder = Embedder("embed", EmbedderConfig(source=str(minilm), device="cpu"), minilm, threads=2)
    batches = [[f"{text} {index}" for text in TEXTS * 3] for index in range(4)]
    with ThreadPoolExecutor(4) as callers:
        concurrent = list(callers.map(lambda texts: embed(embedder, texts).vectors, batches))
    np.testing.assert_allclose(concurrent, [embed(embedder, texts).vectors for texts in batches], atol=1e-5)


def test_a_request_may_lower_the_limit_or_cut_on_the_left(tiny):
    embedder, text = load(tiny()), ["one two three four five"]
    for left, kept in {False: "one two", True: "four five"}.items():
        cut = embed(embedder, text, truncate=True, max_tokens=4, truncate_left=left)
        np.testing.assert_allclose(cut.vectors, embed(embedder, [kept]).vectors, atol=1e-6)


def test_an_added_token_without_an_embedding_is_plain_text(tiny):
    folder, texts = tiny(), ["a cat", "a <image> of it"]
    expected = embed(load(folder), texts).vectors
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    np.testing.assert_allclose(embed(load(folder), texts).vectors, expected, atol=1e-6)
