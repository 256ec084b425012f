import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from app.engine.sampler import Sampler
from app.errors import ModelFault
from app.messages import SamplingParams

LOGITS = np.random.default_rng(0).normal(size=40).astype(np.float32) * 2
PROMPT = np.argsort(-LOGITS)[:3].tolist()


@pytest.mark.parametrize(
    ("params", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [TemperatureLogitsWarper(0.5)]),
        ({"top_k": 4}, [TopKLogitsWarper(4)]),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        ({"repetition_penalty": 1.5}, [RepetitionPenaltyLogitsProcessor(1.5)]),
        (
            {"temperature": 2, "top_k": 12, "top_p": 0.8, "min_p": 0.3},
            [
                TemperatureLogitsWarper(2.0),
                TopKLogitsWarper(12),
                TopPLogitsWarper(0.8),
                MinPLogitsWarper(0.3),
            ],
        ),
    ],
)
def test_tokens_are_sampled_as_transformers_would(params, processors):
    scores = torch.tensor(LOGITS)[None]
    for processor in processors:
        scores = processor(torch.tensor([PROMPT]), scores)
    expected = scores.softmax(-1)[0].numpy()
    samples = [Sampler(SamplingParams(seed=seed, **params), 3).sample(LOGITS, PROMPT) for seed in range(4000)]
    found = np.bincount(samples, minlength=len(LOGITS)) / len(samples)
    assert not found[expected == 0].any()
    assert np.abs(found - expected).max() < 0.025


@pytest.mark.parametrize(
    ("params", "generated", "token"),
    [
        ({"presence_penalty": 1.5}, [], 0),  # the prompt does not count
        ({"presence_penalty": 1.5}, [0], 1),
        ({"presence_penalty": 0.6}, [0, 0], 0),
        ({"frequency_penalty": 0.6}, [0], 0),
        ({"frequency_penalty": 0.6}, [0, 0], 1),
    ],
)
def test_presence_and_frequency_penalties(params, generated, token):
    sampler = Sampler(SamplingParams(temperature=0, **params), prompt_length=2)
    assert sampler.sample(np.array([3, 2, 0], np.float32), [0, 0, *generated]) == token


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 1e-300},
        {"top_p": 0},
        {"min_p": 1},
        {"top_k": 1},
        {"repetition_penalty": 1e-320, "top_k": 1},
    ],
)
def test_extreme_params_give_the_best_token(params):
    assert Sampler(SamplingParams(**params), 1).sample(LOGITS, PROMPT[:1]) == LOGITS.argmax()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_broken_logits_are_an_error(value):
    with pytest.raises(ModelFault):
        Sampler(SamplingParams(), 1).sample(np.array([1, value], np.float32), [0])
