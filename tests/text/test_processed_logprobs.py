"""The logprobs of a rollout, against those that a trainer computes with transformers and PEFT."""

import asyncio
from dataclasses import replace

import pytest
import torch
import transformers
from peft import PeftModel

from app.errors import InvalidRequest
from app.messages import Attempt, Progress, SamplingParams
from tests.text.asking import PROMPT, alone, request

PROCESSED = {"arithmetic": "exact", "logprobs_mode": "processed_logprobs"}
ALLOWED = tuple(range(100, 110))
CASES = {
    "temperature": (SamplingParams(0.6), [transformers.TemperatureLogitsWarper(0.6)]),
    "cutoffs": (
        SamplingParams(0.1, top_k=40, top_p=0.9, min_p=0.05),
        [
            transformers.TemperatureLogitsWarper(0.1),
            transformers.TopKLogitsWarper(40),
            transformers.TopPLogitsWarper(0.9),
            transformers.MinPLogitsWarper(0.05),
        ],
    ),
    "greedy with a bias and a penalty": (
        SamplingParams(0, top_k=1, repetition_penalty=1.5, logit_bias={7: 3.0}),
        [
            transformers.SequenceBiasLogitsProcessor([[[7], 3.0]]),
            transformers.RepetitionPenaltyLogitsProcessor(1.5),
        ],
    ),
}


@pytest.fixture(scope="module")
def policy(folder):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)
    return PeftModel.from_pretrained(base, folder / "a")


def entries(answer):
    return [entry for delta in answer.deltas for entry in delta.logprobs]


@torch.no_grad()
def assert_equal_to_trainers(answer, policy, processors, prompt=PROMPT):
    """The tolerance allows for a temperature of 0.02, which magnifies rounding fifty times."""
    ids = torch.tensor([prompt + answer.tokens])
    logits, process = policy(ids).logits, transformers.LogitsProcessorList(processors)
    assert [entry.token_id for entry in entries(answer)] == answer.tokens != []
    for position, entry in enumerate(entries(answer), len(prompt)):
        expected = process(ids[:, :position], logits[:, position - 1]).log_softmax(-1)[0]
        assert entry.logprob == pytest.approx(expected[entry.token_id].item(), abs=1e-3)
        best = expected.topk(100).values.tolist()
        assert [each.logprob for each in entry.top] == pytest.approx(best, abs=1e-3)


def test_they_are_those_of_the_distribution_that_was_sampled(start, policy):
    engine = start(**PROCESSED)
    for sampling, processors in CASES.values():
        answer = alone(engine, request("a", sampling=replace(sampling, seed=1), max_tokens=8, logprobs=100))
        assert_equal_to_trainers(answer, policy, processors)


def test_they_follow_a_mask_through_draft_tokens_and_a_resumed_stream(start, policy):
    def allow(_, scores):
        return scores.masked_fill(
            ~torch.isin(torch.arange(scores.shape[1]), torch.tensor(ALLOWED)), -torch.inf
        )

    engine, sampling = (
        start(**PROCESSED, speculation=True),
        SamplingParams(0.02, seed=1, repetition_penalty=1.1),
    )
    asked = request("a", sampling=sampling, max_tokens=40, logprobs=100, allowed_token_ids=ALLOWED)
    answer = alone(engine, asked)
    assert engine.stats()["accepted_tokens"]
    penalty, cool = (
        transformers.RepetitionPenaltyLogitsProcessor(1.1),
        transformers.TemperatureLogitsWarper(0.02),
    )
    assert_equal_to_trainers(answer, policy, [penalty, allow, cool])

    rest = alone(engine, replace(asked, attempt=Attempt(1, {0: Progress(answer.tokens[:9])})))
    assert_equal_to_trainers(rest, policy, [penalty, allow, cool], PROMPT + answer.tokens[:9])


def test_the_default_mode_and_a_prompts_logprobs_ignore_the_sampling_parameters(start, policy):
    asked = request("a", sampling=CASES["cutoffs"][0], max_tokens=4, logprobs=100, prompt_logprobs=2)
    raw, processed = (alone(start(**config), asked) for config in ({"arithmetic": "exact"}, PROCESSED))
    assert_equal_to_trainers(raw, policy, [])
    assert list(raw.deltas[0].prompt_logprobs) == list(processed.deltas[0].prompt_logprobs) != []


@pytest.mark.parametrize("limit", [2, 12])
def test_max_running_choices_limits_how_many_are_under_way(start, limit):
    async def most_at_once():
        under_way, most = set(), 0
        asked = request(n=24, max_tokens=40, ignore_eos=True)
        async for delta in start(max_running_choices=limit).generate(asked):
            if hasattr(delta, "choice"):
                (under_way.discard if delta.finish_reason else under_way.add)(delta.choice)
                most = max(most, len(under_way))
        return most

    assert asyncio.run(most_at_once()) == limit


def test_more_logprobs_than_a_response_can_hold_are_refused_at_once(start):
    with pytest.raises(InvalidRequest, match="21,053,440 logprobs of output tokens"):
        alone(start(), request(n=2048, logprobs=256, max_tokens=40))
