"""Tokens drawn for a whole step in torch, against those that each sampler chooses alone."""

import random

import numpy as np
import pytest
import torch

from app.engine.device_sampler import Draw, draw_tokens
from app.engine.sampler import Sampler
from app.messages import Sampling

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


def some_draw(draw):
    settings = {key: draw.choice(values) for key, values in CHOICES.items() if draw.random() < 0.4}
    vocab_size, tokens = draw.choice([None, 200, 150]), draw.choices(range(20), k=draw.randint(4, 30))
    allowed = np.arange(vocab_size or 200) % draw.randint(2, 90) == 1 if draw.random() < 0.3 else None
    return Draw(Sampler(Sampling(seed=draw.getrandbits(64), **settings), 4), tokens, vocab_size, allowed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["distinct", "with ties"])
def test_each_row_gets_its_samplers_token_whatever_the_others_ask(dtype):
    torch.manual_seed(0)
    draw = random.Random(0)
    for size in (1, 1, 2, 3, 7, 50, 500):
        logits = (torch.randn(2 * size, 200) * 3).to(dtype)
        draws = {row: some_draw(draw) for row in draw.sample(range(2 * size), size)}
        rows = logits.float().numpy().copy()
        alone = {
            row: each.sampler.choose(rows[row, : each.vocab_size], each.tokens, each.allowed)
            for row, each in draws.items()
        }
        assert draw_tokens(logits, draws) == alone
        assert np.array_equal(logits.float(), rows)  # logprobs are read from them afterwards


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_damaged_row_gets_no_token_unless_the_damage_is_past_its_vocabulary(temperature):
    logits = torch.tensor([[0, 99, torch.nan], [0, 99, torch.inf], [0, 99, torch.nan], [0, 0, 99]])
    sampler = Sampler(Sampling(temperature=temperature, top_p=0.5), 1)
    draws = {row: Draw(sampler, [0], size) for row, size in enumerate([3, 3, 2, 3])}
    assert draw_tokens(logits, draws) == {2: 1, 3: 2}
