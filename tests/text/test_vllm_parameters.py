"""What vLLM's parameters do in a real engine."""

import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from app.errors import InvalidRequest
from app.messages import Constraint, SamplingParams, TextPrompt
from tests.checkpoints import SMOLLM
from tests.text.asking import KV_TOKEN_BYTES, PROMPT, alone, answer, request

START, END = 1, 2  # <|im_start|> and <|im_end|>


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)


def biased(token, **options):
    return request(sampling=SamplingParams(0, logit_bias={token: 100}), **{"max_tokens": 3} | options)


def test_min_tokens_holds_back_the_end_token_stop_tokens_and_stop_strings(start, tokenizer):
    engine, word = start(), tokenizer.encode("cat")[0]
    assert alone(engine, biased(END, min_tokens=5, max_tokens=9)).tokens.index(END) == 5
    assert alone(engine, biased(word, min_tokens=2, stop_token_ids=(word,))).tokens.index(word) == 2
    assert alone(engine, biased(word, min_tokens=3, stop=("cat",), max_tokens=9)).text == "catcat"
    with pytest.raises(InvalidRequest, match="min_tokens"):
        alone(engine, request(min_tokens=41))


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_is_left_out_unless_it_is_asked_for(start, tokenizer, include):
    engine, word = start(), tokenizer.encode("cat")[0]
    by_token = alone(engine, biased(word, stop_token_ids=(word,), include_stop_str_in_output=include))
    by_text = alone(engine, biased(word, stop=("at",), include_stop_str_in_output=include))
    assert (by_token.text, by_token.finish, by_token.deltas[-1].stop_token) == ("cat" * include, "stop", word)
    assert by_text.text == ("cat" if include else "c")


def test_special_tokens_are_shown_on_request_and_stop_strings_always_see_them(start):
    engine = start()
    assert alone(engine, biased(START)).text == ""
    assert alone(engine, biased(START, skip_special_tokens=False)).text == "<|im_start|>" * 3
    stopped = alone(engine, biased(START, stop=("<|im_start|>",)))
    assert (stopped.tokens, stopped.text, stopped.finish) == ([START], "", "stop")
    unmatched = alone(engine, biased(START, stop=("<|im_start|>user",)))
    assert (unmatched.text, unmatched.finish) == ("", "length")


def test_bad_words_are_transformers_bad_words(start, folder, tokenizer):
    engine, sampling = start(), SamplingParams(0, logit_bias=dict.fromkeys(tokenizer.encode(" big cat"), 100))
    free = alone(engine, request(sampling=sampling, max_tokens=12))
    word = tokenizer.decode(free.tokens[:2])
    banned = [tokenizer.encode(space + word.strip()) for space in ("", " ")]
    theirs = AutoModelForCausalLM.from_pretrained(folder / "base").generate(
        torch.tensor([PROMPT]),
        max_new_tokens=12,
        do_sample=False,
        bad_words_ids=banned,
        sequence_bias=[[[token], 100.0] for token in sampling.logit_bias],
    )
    ours = alone(engine, request(sampling=sampling, max_tokens=12, bad_words=(word,)))
    assert ours.tokens == theirs[0, len(PROMPT) :].tolist() != free.tokens


def test_only_allowed_tokens_are_sampled_even_with_speculation(start):
    engine = start(speculation=True)
    assert set(
        alone(engine, request(sampling=SamplingParams(seed=0), allowed_token_ids=(70, 80))).tokens
    ) == {70, 80}
    with pytest.raises(InvalidRequest, match="leave no token"):
        alone(engine, request(allowed_token_ids=(END,), min_tokens=1))


@pytest.mark.parametrize(("side", "kept"), [("left", PROMPT[-9:]), ("right", PROMPT[:9])])
def test_a_prompt_is_truncated(start, side, kept):
    engine = start(context_length=64)
    cut = alone(engine, request(truncate_prompt_tokens=9, truncation_side=side, return_token_ids=True))
    assert (list(cut.deltas[0].prompt_token_ids), cut.tokens) == (
        kept,
        alone(engine, request(prompt=kept)).tokens,
    )
    fitted = alone(
        engine, request(prompt=TextPrompt("word " * 9000), truncate_prompt_tokens=-1, return_token_ids=True)
    )
    assert len(fitted.deltas[0].prompt_token_ids) == 64 - 40


def test_prompt_logprobs_are_transformers_even_after_a_prefix_hit(start, folder):
    engine, prompt = start(arithmetic="exact"), PROMPT * 3
    alone(engine, request(prompt=prompt, max_tokens=1))
    first, *rest = (
        alone(engine, request(prompt=prompt, prompt_logprobs=2, max_tokens=1)).deltas[0].prompt_logprobs
    )
    with torch.no_grad():
        logprobs = (
            AutoModelForCausalLM.from_pretrained(folder / "base")(torch.tensor([prompt]))
            .logits[0]
            .log_softmax(1)
        )

    assert first.logprob is None
    for entry, token, row in zip(rest, prompt[1:], logprobs[:-1], strict=True):
        assert (entry.token_id, entry.logprob) == (token, pytest.approx(float(row[token]), abs=1e-3))
        assert entry.rank == pytest.approx(1 + int((row > row[token]).sum()), abs=3)
        assert [top.token_id for top in entry.top] == row.topk(2).indices.tolist()


def test_a_lower_priority_number_overtakes_when_the_kv_cache_is_short(start):
    engine, order = start(kv_cache_gb=256 * KV_TOKEN_BYTES / 2**30), []

    async def ask(index, priority):
        await answer(engine, request(prompt=[100 + index] * 150, max_tokens=90, priority=priority))
        order.append(priority)

    async def run():
        await asyncio.gather(*(ask(index, priority) for index, priority in enumerate([5, 5, 5, 1, -1])))

    asyncio.run(run())
    assert [priority for priority in order if priority < 5] == [-1, 1]
    assert order[-2:] == [5, 5]


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "SELECT " column ("," column)?\ncolumn ::= "a" | "b"',
        'start: "SELECT " COLUMN ("," COLUMN)?\nCOLUMN: /[ab]/',
    ],
    ids=["GBNF", "Lark"],
)
def test_a_grammar(start, grammar):
    engine = start()
    texts = {
        alone(
            engine,
            request(sampling=SamplingParams(seed=seed), constraint=Constraint("grammar", grammar, "p")),
        ).text
        for seed in range(12)
    }
    assert len(texts) > 1
    assert texts <= {f"SELECT {first}{rest}" for first in "ab" for rest in ("", ",a", ",b")}


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("root ::= missing", "missing"),
        ('start: "a" }', "cannot be enforced"),
        ("start: r0\n" + "\n".join(f"r{i}: r{i + 1}" for i in range(5000)), "500 rules"),
    ],
    ids=["GBNF", "Lark", "long"],
)
def test_a_faulty_grammar_is_refused(start, grammar, cause):
    with pytest.raises(InvalidRequest, match=cause):
        alone(start(), request(constraint=Constraint("grammar", grammar, "p")))


def test_as_many_choices_as_the_docs_allow(start):
    choices = [f"{number} choice" for number in range(4096)]
    assert alone(start(), request(constraint=Constraint("choice", choices, "p"))).text in choices
