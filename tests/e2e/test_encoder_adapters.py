"""The life of an encoder's adapters on a real server, with PEFT and sentence-transformers as oracles."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from sentence_transformers import SentenceTransformer, SparseEncoder
from sklearn.linear_model import LogisticRegression
from transformers import AutoTokenizer

from tests.cli.running import refusal, roundhouse
from tests.console.browser import chromium, enter_key, watched_page
from tests.encoders import training
from tests.encoders.adapters import save_language_reranker, save_masked_lm, save_peft, save_setfit
from tests.servers import MINILM, eventually, serve_file, start_server

pytestmark = pytest.mark.slow

ADMIN = "an-admin-key"
EXAMPLES = {
    "rail": ["When does the train leave?", "The locomotive is late.", "Which platform?", "A ticket to Oslo"],
    "food": ["How long do I boil an egg?", "The soup needs salt.", "Is there cake?", "A recipe for bread"],
}
TEXTS = [text for texts in EXAMPLES.values() for text in texts]
LABELS = [label for label, texts in EXAMPLES.items() for _ in texts]
ROWS = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder of fine-tunes of MiniLM, and what each one's own library gives for `TEXTS`."""
    folder, tokenizer = tmp_path_factory.mktemp("tuned"), AutoTokenizer.from_pretrained(MINILM)
    inputs, options = tokenizer(TEXTS, padding=True, return_tensors="pt"), {"target_modules": ["value"]}
    expected = {"embed": (base := SentenceTransformer(MINILM, device="cpu")).encode(TEXTS)}
    with torch.no_grad():
        for seed, name in enumerate(["search1", "search2"]):
            hidden = save_peft(folder / name, MINILM, seed=seed, **options)(**inputs).last_hidden_state
            summed = (hidden * inputs["attention_mask"][..., None]).sum(dim=1)
            expected[name] = torch.nn.functional.normalize(summed).numpy()
        pairs = tokenizer(TEXTS, TEXTS[::-1], padding=True, return_tensors="pt")
        for name, labels in {"nli": 3, "relevance": 1, "stars": 2}.items():
            model = save_peft(folder / name, MINILM, labels, **options)
            expected[name], expected[name, "pairs"] = (
                model(**each).logits.numpy() for each in (inputs, pairs)
            )
    (folder / "stars/config.json").write_text('{"problem_type": "regression"}')

    head = LogisticRegression(C=100).fit(expected["embed"], LABELS)
    expected["setfit"] = head.predict_proba(base.encode(TEXTS))
    save_setfit(folder / "setfit", MINILM, head)
    rows = training.write(folder / "rows.jsonl", ROWS)
    training.train(rows, MINILM, folder / "topics")
    training.train(rows, MINILM, folder / "topics-lora", "--lora", "2")

    save_masked_lm(folder / "splade", MINILM)
    judge = save_language_reranker(folder / "judge", folder / "qwen")
    expected["judge"] = judge.predict([(TEXTS[0], text) for text in TEXTS], batch_size=1)
    decoder = save_peft(folder / "decoder-lora", folder / "judge", labels=4)
    rows = AutoTokenizer.from_pretrained(folder / "judge")(TEXTS)["input_ids"]
    expected["decoder-lora"] = torch.cat([decoder(torch.tensor([ids])).logits.detach() for ids in rows])
    return SimpleNamespace(folder=folder, expected=expected)


@pytest.fixture(scope="module")
def encoders(tuned, tiny):
    adapters = {name: str(tuned.folder / name) for name in ("nli", "relevance", "stars", "topics")}
    models = {
        "embed": {"kind": "embedder", "source": MINILM, "adapters": adapters},
        "sparse": {"kind": "embedder", "source": str(tuned.folder / "splade"), "pooling": "splade"},
        "judge": {"kind": "reranker", "source": str(tuned.folder / "judge"), "arithmetic": "exact"},
        "tiny": {"kind": "generator", "source": tiny[0], "adapters": {"a": tiny[1][0]}, "kv_cache_gb": 0.01},
        "auto": {"kind": "router", "classifier": "topics", "routes": {"rail": "a"}, "default": "tiny"},
    }
    with start_server(serve_file(models), api_key=ADMIN, ROUNDHOUSE_ADMIN_KEY=ADMIN) as server:
        yield server


def command(server, *arguments):
    return roundhouse(*arguments, ROUNDHOUSE_URL=server.url, ROUNDHOUSE_ADMIN_KEY=ADMIN)


def succeed(server, *arguments):
    result = command(server, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def post(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def embed(server, model, texts=TEXTS, **fields):
    reply = post(server, "/v1/embeddings", model=model, input=texts, **fields)
    return np.array([item["embedding"] for item in reply["data"]])


def predict(server, model, inputs, **fields):
    """The scores of each input, in the order of their labels' names."""
    rows = post(server, "/predict", model=model, inputs=inputs, **fields)
    return np.array([[each["score"] for each in sorted(row, key=lambda x: x["label"])] for row in rows])


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=5e-3)


def test_an_embedder_is_pushed_compared_split_and_rolled_back(encoders, tuned, tmp_path):
    for name in ("search1", "search2"):
        succeed(encoders, "adapter", "push", "search", tuned.folder / name)
        assert_close(embed(encoders, "search"), tuned.expected[name])
    assert abs(tuned.expected["search1"] - tuned.expected["search2"]).max() > 0.05

    queries = [{"query": text, "positive": text} for text in TEXTS]
    file = training.write(tmp_path / "queries.jsonl", queries)
    scores = json.loads(succeed(encoders, "eval", file, "search@1", "search@2", "--json"))["models"]
    assert [(each["recall@1"], each["ndcg@10"]) for each in scores] == [(100, 100)] * 2
    assert scores[0]["fingerprint"] != scores[1]["fingerprint"]

    split = "alias", "set", "find", "search@1=50", "search@2=50"
    assert "cannot be compared" in refusal(command(encoders, *split))
    succeed(encoders, *split, "--mix-vector-spaces")
    answered = set()
    for user in map(str, range(16)):
        reply = post(encoders, "/v1/embeddings", model="find", input=TEXTS[0], user=user)
        assert_close(reply["data"][0]["embedding"], tuned.expected[reply["model"].replace("@", "")][0])
        answered.add(reply["model"])
    assert answered == {"search@1", "search@2"}

    succeed(encoders, "adapter", "rollback", "search")
    assert_close(embed(encoders, "search"), tuned.expected["search1"])
    assert "of kind 'embedder'" in refusal(
        command(encoders, "adapter", "push", "search", tuned.folder / "nli")
    )


def test_in_a_mixed_crowd_each_request_is_answered_by_its_own_weights(encoders, tuned):
    succeed(encoders, "adapter", "push", "setfit", tuned.folder / "setfit", "--base-model", "embed")

    def ask(case):
        model, index = case
        if model == "embed":
            return embed(encoders, model, [TEXTS[index]])[0]
        return predict(encoders, model, [[TEXTS[index]]], raw_scores=model != "setfit")[0]

    cases = [(model, index) for index in range(8) for model in ("embed", "nli", "relevance", "setfit")] * 3
    with ThreadPoolExecutor(32) as pool:
        for (model, index), result in zip(cases, pool.map(ask, cases), strict=True):
            assert_close(result, tuned.expected[model][index])


def test_pairs_reranking_and_sparse_vectors_on_teis_routes(encoders, tuned):
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    probabilities = torch.from_numpy(tuned.expected["nli", "pairs"]).softmax(dim=1)
    assert_close(predict(encoders, "nli", pairs), probabilities)
    [ranked] = post(encoders, "/rerank", model="relevance", query=TEXTS[0], texts=TEXTS[-1:], raw_scores=True)
    assert_close(ranked["score"], tuned.expected["relevance", "pairs"][0, 0])
    assert_close(predict(encoders, "stars", [[text] for text in TEXTS]), tuned.expected["stars"])
    assert encoders.http.post("/v1/embeddings", json={"model": "nli", "input": "a"}).status_code == 400

    [vector] = post(encoders, "/embed_sparse", inputs=TEXTS[0])
    expected = SparseEncoder(str(tuned.folder / "splade")).encode(TEXTS[0], convert_to_sparse_tensor=False)
    ours = np.zeros(len(expected))
    ours[[each["index"] for each in vector]] = [each["value"] for each in vector]
    assert_close(ours, expected)


def test_a_decoder_reranks_by_prompt_and_classifies_with_an_adapter(encoders, tuned):
    results = post(encoders, "/v1/rerank", model="judge", query=TEXTS[0], documents=TEXTS)["results"]
    scores = [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]
    assert_close(scores, tuned.expected["judge"])

    succeed(encoders, "adapter", "push", "mood", tuned.folder / "decoder-lora")
    logits = predict(encoders, "mood", [[text] for text in TEXTS], raw_scores=True)
    assert_close(logits, tuned.expected["decoder-lora"])
    assert {encoders.status(name)["runtime"] for name in ("embed", "sparse", "judge")} == {"packed"}


def test_the_console_tries_an_adapter(encoders):
    with chromium() as browser, watched_page(browser, encoders.url) as page:
        enter_key(page, ADMIN)
        page.get_by_role("link", name="Encoders").click()
        form = page.locator("#classification")
        form.get_by_label("Classifier").select_option("topics")
        form.get_by_label("Text").fill(TEXTS[-1])
        form.get_by_role("button", name="Classify").click()
        expect(form.locator("li").first).to_contain_text("food")


def test_an_adapter_decides_a_routers_routes_in_each_of_its_versions(encoders, tuned):
    def routes():
        bodies = ({"messages": [{"role": "user", "content": text}]} for text in (TEXTS[0], TEXTS[-1]))
        return [
            post(encoders, "/v1/chat/completions", model="auto", max_tokens=1, **b)["model"] for b in bodies
        ]

    assert routes() == ["a", "tiny"]
    succeed(encoders, "adapter", "push", "topics", tuned.folder / "topics-lora")
    assert routes() == ["a", "tiny"]
    assert "no label 'rail'" in refusal(command(encoders, "adapter", "push", "topics", tuned.folder / "nli"))

    arguments = "eval", tuned.folder / "rows.jsonl", "topics@0", "topics@1", "auto", "--json"
    scores = json.loads(succeed(encoders, *arguments))["models"]
    assert [(each["accuracy"], each["f1"], each["confusions"]) for each in scores] == [(100, 100, [])] * 3
    assert scores[0]["fingerprint"] != scores[1]["fingerprint"] == scores[2]["fingerprint"]


def test_a_key_reaches_only_its_adapter_and_is_charged_for_it(encoders):
    key = succeed(encoders, "key", "create", "team", "--models", "nli").strip()

    def status(model):
        body, headers = {"model": model, "inputs": "a"}, {"Authorization": f"Bearer {key}"}
        return encoders.http.post("/predict", json=body, headers=headers).status_code

    assert (status("nli"), status("relevance")) == (200, 403)
    eventually(
        lambda: any({"team", "nli"} <= {*row.split()} for row in succeed(encoders, "usage").splitlines())
    )
