"""Tokens sampled for a whole batch in torch, against those that each host sampler gives alone."""

import random

import numpy as np
import pytest
import torch

from app.engine import device_sampler
from app.engine.device_sampler import SamplingInput, sample_on_device
from app.engine.sampler import Sampler
from app.messages import SamplingParams

CHOICES = {
    "temperature": [0, 1e-9, 0.5, 1, 2],
    "top_k": [1, 5, 199, 1000],
    "top_p": [1e-6, 0.5, 0.95],
    "min_p": [0.05, 1],
    "presence_penalty": [-2, 1],
    "frequency_penalty": [-0.5, 2],
    "repetition_penalty": [0.5, 1.3, 100],
    "logit_bias": [{3: 100}, {0: -100, 5: 4}],
}


def random_input(rng):
    params = {key: rng.choice(values) for key, values in CHOICES.items() if rng.random() < 0.4}
    vocab_size, tokens = rng.choice([None, 200, 150]), rng.choices(range(20), k=rng.randint(4, 30))
    mask = np.arange(vocab_size or 200) % rng.randint(2, 90) == 1 if rng.random() < 0.3 else None
    return SamplingInput(
        Sampler(SamplingParams(seed=rng.getrandbits(64), **params), 4), tokens, vocab_size, mask
    )


@pytest.mark.parametrize("shortlist", [12, 4096])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["distinct", "with ties"])
def test_each_row_gets_its_samplers_token_whatever_the_others_ask(dtype, shortlist, monkeypatch):
    monkeypatch.setattr(device_sampler, "SHORTLIST", shortlist)
    monkeypatch.setattr(device_sampler, "SEARCH_BLOCK", 16)
    torch.manual_seed(0)
    rng = random.Random(0)
    for size in (*[1, 2, 3] * 30, 7, 50, 500):
        logits = (torch.randn(2 * size, 200) * 3).to(dtype)
        inputs = {row: random_input(rng) for row in rng.sample(range(2 * size), size)}
        rows = logits.float().numpy().copy()
        alone = {
            row: each.sampler.sample(rows[row, : each.vocab_size], each.tokens, each.mask)
            for row, each in inputs.items()
        }
        assert sample_on_device(logits, inputs) == alone
        assert np.array_equal(logits.float(), rows)  # logprobs are read from them afterwards


def test_top_p_sorts_the_whole_vocabulary_only_for_a_row_that_keeps_most_of_it(monkeypatch):
    shapes, sort = [], torch.Tensor.sort
    monkeypatch.setattr(
        torch.Tensor, "sort", lambda x, **options: shapes.append(x.shape) or sort(x, **options)
    )
    logits = torch.randn(3, 50_000, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [[5], [1], [5]]
    )
    sampler = Sampler(SamplingParams(temperature=1, top_p=0.95, seed=0), 1)
    sampled = sample_on_device(logits, dict.fromkeys(range(3), SamplingInput(sampler, [0], None)))
    assert list(sampled.values()) == [sampler.sample(row, [0]) for row in logits.numpy()]
    assert shapes == [(1, 50_000)]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_non_finite_row_gets_no_token_unless_the_bad_logit_is_past_its_vocabulary(temperature):
    logits = torch.tensor([[0, 99, torch.nan], [0, 99, torch.inf], [0, 99, torch.nan], [0, 0, 99]])
    sampler = Sampler(SamplingParams(temperature=temperature, top_p=0.5), 1)
    inputs = {row: SamplingInput(sampler, [0], size) for row, size in enumerate([3, 3, 2, 3])}
    assert sample_on_device(logits, inputs) == {2: 1, 3: 2}
