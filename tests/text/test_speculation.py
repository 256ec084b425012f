"""Speculation may change when tokens come, never which."""

import json
import shutil
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from app.engine.speculation import speculator
from app.errors import LoadError
from app.messages import ChatPrompt, SamplingParams
from app.sources import fetch
from tests.checkpoints import SMOLLM
from tests.text.asking import GREEDY, KV_TOKEN_BYTES, NAMES, PROMPT, alone, request, together


@pytest.fixture
def own_draft(folder, monkeypatch):
    """The base drafts for itself: right for its own greedy text, and mostly wrong for its adapters'."""
    monkeypatch.setattr(
        speculator, "VERIFY_COST", -0.8
    )  # or a drafter as large as the model is never worth it
    return {"draft_model": str(folder / "base")}


@pytest.mark.parametrize("sampling", [GREEDY, SamplingParams(seed=3, top_k=2, repetition_penalty=1.1)])
@pytest.mark.parametrize("kv_cache_gb", [1.0, KV_TOKEN_BYTES * 384 / 2**30], ids=["roomy", "preempting"])
@pytest.mark.slow
def test_a_draft_model_leaves_a_mixed_batch_unchanged(start, own_draft, sampling, kv_cache_gb):
    requests = [request(name, PROMPT[:size], sampling, 70) for size in (20, 70) for name in NAMES]
    speculating = start(speculation=own_draft, kv_cache_gb=kv_cache_gb)
    wanted = [one.tokens for one in together(start(), requests)]
    assert [one.tokens for one in together(speculating, requests)] == wanted
    stats = speculating.stats()
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    assert (stats["preemptions"] > 0) == (kv_cache_gb < 1)


def test_a_perfect_draft_is_all_accepted_up_to_the_end_of_the_context(start, own_draft):
    speculating, long = (
        start(speculation=own_draft, context_length=640),
        request(prompt=PROMPT * 8, max_tokens=None),
    )
    assert alone(speculating, long).tokens == alone(start(context_length=640), long).tokens
    assert speculating.stats()["accepted_tokens"] == speculating.stats()["drafted_tokens"] > 55


def test_sampling_keeps_its_distribution(start, folder, own_draft):
    speculating, prompt = start(speculation=own_draft), PROMPT[:4]
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    wanted = {(): 1.0}
    for _ in range(3):
        best = {
            path: model(torch.tensor([[*prompt, *path]])).logits[0, -1].detach().topk(2) for path in wanted
        }
        wanted = {
            (*path, int(token)): wanted[path] * float(chance)
            for path, (scores, tokens) in best.items()
            for token, chance in zip(tokens, scores.softmax(0), strict=True)
        }
    samples = [request("base", prompt, SamplingParams(seed=seed, top_k=2), 4) for seed in range(600)]
    found = Counter(
        tuple(one.tokens[:3]) for i in range(0, 600, 4) for one in together(speculating, samples[i : i + 4])
    )
    assert found.keys() <= wanted.keys()
    assert max(abs(found[path] / 600 - chance) for path, chance in wanted.items()) < 0.05
    assert speculating.stats()["accepted_tokens"] > 200


def test_it_backs_off_when_drafts_are_wrong_or_the_batch_is_full(start, own_draft):
    speculating = start(speculation=own_draft)
    alone(speculating, request("b", sampling=SamplingParams(temperature=2, seed=0), max_tokens=200))
    drafted = speculating.stats()["drafted_tokens"]
    assert drafted < 50
    together(speculating, [request(prompt=PROMPT[:4], max_tokens=100) for _ in range(20)])
    assert speculating.stats()["drafted_tokens"] - drafted < 200  # only while the batch fills and drains


def test_lookup_speeds_through_a_copy_and_still_stops_on_time(start):
    text = (
        "The night train leaves platform four at ten, crosses two rivers and a wide plain under the stars, "
        "and reaches the coast before dawn."
    )
    chat = ChatPrompt([{"role": "user", "content": f"Repeat this sentence exactly: {text}"}])
    plain, speculating = start(fetch(SMOLLM), {}, speculation=False), start(fetch(SMOLLM), {})
    for options in ({}, {"stop": ("reaches",)}, {"max_tokens": 9}):
        ours, wanted = (
            alone(generator, request(prompt=chat, **options)) for generator in (speculating, plain)
        )
        assert ours == wanted
    assert speculating.stats()["accepted_tokens"] > 15


def test_a_draft_model_with_another_vocabulary_is_refused(start, folder, tmp_path):
    path = shutil.copytree(folder / "base", tmp_path / "draft") / "tokenizer.json"
    tokenizer = json.loads(path.read_bytes())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(LoadError, match="another vocabulary"):
        start(speculation={"draft_model": str(path.parent)})
