"""The whole generator in one process: an answer must not depend on what else the engine is doing."""

import asyncio
import json
import shutil
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from app.errors import ContextLengthExceeded, InvalidRequest, LoadError, ModelFault, ModelIdentityMismatch
from app.messages import (
    ChatPrompt,
    Constraint,
    DetokenizeRequest,
    GenerateRequest,
    SamplingParams,
    Target,
    TextPrompt,
    TokenizeRequest,
)
from app.sources import fetch
from tests.checkpoints import SMOLLM, save_decoder
from tests.text.asking import GREEDY, KV_TOKEN_BYTES, NAMES, PROMPT, Answer, alone, answer, request, together


def test_greedy_text_is_that_of_peft(start, folder):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder / "base"), folder / "b")
    theirs = model.generate(input_ids=torch.tensor([PROMPT]), max_new_tokens=40, do_sample=False)
    assert alone(start(), request("b")).tokens == theirs[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("sampling", [GREEDY, SamplingParams(seed=7, top_p=0.9, frequency_penalty=0.5)])
def test_the_same_text_alone_in_a_batch_after_a_prefix_hit_and_after_preemption(start, sampling):
    requests = [request(name, PROMPT * size, sampling, 150) for size in (1, 5) for name in NAMES]
    generator = start()
    cold = [alone(start() if index == 3 else generator, r) for index, r in enumerate(requests)]
    wanted = [one.tokens for one in cold]
    assert [one.cached for one in cold[:4]] == [0] * 4, "KV must not cross from one adapter to another"
    assert len({tuple(tokens) for tokens in wanted}) == 6

    warm = [alone(generator, r) for r in requests]
    assert [one.tokens for one in warm] == wanted
    assert all(one.cached >= 64 for one in warm)

    assert [one.tokens for one in together(start(), requests)] == wanted

    cramped = start(kv_cache_gb=512 * KV_TOKEN_BYTES / 2**30)
    assert [one.tokens for one in together(cramped, requests)] == wanted
    assert cramped.stats()["preemptions"] > 0


def test_a_real_model_answers_and_stops(start):
    generator = start(fetch(SMOLLM), {})
    question = ChatPrompt([{"role": "user", "content": "What is the capital of France?"}])
    whole = alone(generator, request(prompt=question, max_tokens=None))
    assert (whole.text, whole.finish) == ("The capital of France is Paris.", "stop")
    for stream in (True, False):
        cut = alone(generator, request(prompt=question, stop=("al of Fr",), stream=stream))
        assert (cut.text, cut.finish) == ("The capit", "stop")
    endless = alone(generator, request(prompt=question, max_tokens=12, ignore_eos=True))
    assert (len(endless.tokens), endless.finish) == (12, "length")


def test_an_adapter_that_gives_nan_fails_only_its_own_requests(start):
    generator = start()
    broken, healthy = together(generator, [request("nan"), request("a")])
    assert isinstance(broken, ModelFault)
    assert healthy.tokens == alone(start(), request("a")).tokens


def test_leaving_frees_the_kv(start):
    generator = start()

    async def leave():
        events = generator.generate(request(max_tokens=1900, ignore_eos=True))
        await anext(events)
        assert generator.stats()["kv_blocks_used"] > 0
        await events.aclose()
        await answer(generator, request(max_tokens=1))

    asyncio.run(leave())
    generator.close()
    assert (generator.stats()["running"], generator.stats()["kv_blocks_used"]) == (0, 0)


def test_limits(start):
    generator = start(max_tokens=5, context_length=100)
    assert len(alone(generator, request(max_tokens=10**9)).tokens) == 5
    assert len(alone(generator, request(prompt=[5] * 98, max_tokens=None)).tokens) == 2
    with pytest.raises(ContextLengthExceeded, match=r"98 tokens.*take 3.*holds 100"):
        alone(generator, request(prompt=[5] * 98, max_tokens=3))
    with pytest.raises(ContextLengthExceeded, match="50000000 characters"):
        alone(generator, request(prompt=TextPrompt("a" * 50_000_000)))
    with pytest.raises(InvalidRequest, match="empty"):
        alone(generator, request(prompt=TextPrompt("")))


def test_the_context_is_never_larger_than_the_kv_pool(start):
    small = 64 * KV_TOKEN_BYTES / 2**30
    generator = start(kv_cache_gb=small)
    assert "holds 64 tokens" in generator.info.warnings[0]
    with pytest.raises(ContextLengthExceeded):
        alone(generator, request())
    with pytest.raises(LoadError, match="kv_cache_gb"):
        start(kv_cache_gb=small, context_length=128)


def fingerprints(generator):
    """The fingerprint that each model reports as it starts to answer."""

    async def ask(name):
        started, *_ = [event async for event in generator.generate(request(name, max_tokens=1))]
        return started.fingerprint

    return {name: asyncio.run(ask(name)) for name in NAMES if name in {"base", *generator.files}}


def test_a_request_for_other_weights_is_refused(start):
    generator = start()
    for target in (Target("c"), Target("a", fingerprints(generator)["b"])):
        with pytest.raises(ModelIdentityMismatch):
            alone(generator, GenerateRequest(target, PROMPT))


def test_fingerprints_follow_content_not_names(start, folder, tmp_path):
    first = fingerprints(start())
    moved = fingerprints(start(shutil.copytree(folder / "base", tmp_path / "copy"), {"a": folder / "b"}))
    assert (moved["base"], moved["a"]) == (first["base"], first["b"])
    other = start(save_decoder(tmp_path / "other", seed=1))
    other.files = {name: replace(files, ignore_base_mismatch=True) for name, files in other.files.items()}
    assert not set(fingerprints(other).values()) & set(first.values())


def test_an_adapter_brings_its_own_template_and_end_token(start, folder, tmp_path):
    third = alone(start(), request("a")).tokens[2]
    end = AutoTokenizer.from_pretrained(SMOLLM).convert_ids_to_tokens(third)
    own = shutil.copytree(folder / "a", tmp_path / "own")
    (own / "chat_template.jinja").write_text("Q: {{ messages[0].content }}{{ eos_token }}")
    (own / "tokenizer_config.json").write_text(json.dumps({"eos_token": end}))
    generator, target = start(adapters={"own": own}), Target("own")
    ids = asyncio.run(
        generator.call(TokenizeRequest(target, ChatPrompt([{"role": "user", "content": "why"}])))
    )
    assert asyncio.run(generator.call(DetokenizeRequest(target, ids))) == f"Q: why{end}"
    stopped = alone(generator, request("own"))
    assert (stopped.tokens[2:], stopped.finish) == ([third], "stop")


def test_half_precision_runs_on_the_reference_kernels(start):
    generator = start(dtype="bfloat16", arithmetic="exact")
    assert (generator.info.runtime, generator.info.dtype) == ("torch", "bfloat16")
    assert len(alone(generator, request("a")).tokens) == 40


def test_int8_is_a_model_of_its_own(start):
    assert start(quantization="int8").info.fingerprint != start().info.fingerprint
    with pytest.raises(LoadError, match="int8"):
        start(quantization="int8", dtype="float16", arithmetic="exact")


def choices(generator, request):
    async def run():
        return [event async for event in generator.generate(request)]

    started, *deltas = asyncio.run(run())
    count = len(request.prompts) * request.n
    return started, [Answer.of(0, [d for d in deltas if d.choice == index]) for index in range(count)]


def test_each_choice_is_what_its_prompt_and_seed_give_alone(start):
    generator, prompts = start(), (PROMPT, [*PROMPT, 7], [8, 9])
    started, answers = choices(generator, request("a", prompts, SamplingParams(seed=5), max_tokens=6, n=4))
    assert started.prompt_tokens == 70 + 71 + 2
    assert sum(delta.cached_tokens for answer in answers for delta in answer.deltas) == 64
    expected = [request("a", p, SamplingParams(seed=5 + i), max_tokens=6) for p in prompts for i in range(4)]
    assert [answer.tokens for answer in answers] == [
        answer.tokens for answer in together(generator, expected)
    ]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echoed_and_generated_logprobs_are_transformers(start, folder, max_tokens):
    generator = start(arithmetic="exact")
    prompt = list(range(100, 400))  # several chunks, and cached by the first call
    alone(generator, request(prompt=prompt, max_tokens=1))
    answer = alone(generator, request(prompt=prompt, max_tokens=max_tokens, echo=True, logprobs=2))
    tokens = torch.tensor(prompt + answer.tokens)
    with torch.no_grad():
        theirs = (
            AutoModelForCausalLM.from_pretrained(folder / "base")(tokens[None]).logits[0, :-1].log_softmax(1)
        )

    first, *rest = [logprob for delta in answer.deltas for logprob in delta.logprobs]
    assert (first.logprob, len(answer.tokens), answer.finish) == (None, max_tokens, "length")
    assert answer.deltas[0].text == asyncio.run(generator.call(DetokenizeRequest(Target("base"), prompt)))
    ours = torch.tensor([[score.logprob, *(best.logprob for best in score.top)] for score in rest])
    wanted = torch.cat([theirs.gather(1, tokens[1:, None]), theirs.topk(2).values], dim=1)
    torch.testing.assert_close(ours, wanted, atol=2e-3, rtol=0)


def test_logit_bias_forces_and_bans(start):
    generator = start()
    [usual] = alone(generator, request(max_tokens=1)).tokens
    for bias, holds in [({500: 100}, lambda token: token == 500), ({usual: -100}, usual.__ne__)]:
        assert holds(
            alone(generator, request(sampling=SamplingParams(0, logit_bias=bias), max_tokens=1)).tokens[0]
        )
    with pytest.raises(InvalidRequest, match="99999"):
        alone(generator, request(sampling=SamplingParams(logit_bias={99999: 1})))


def test_grammars_in_a_mixed_batch_with_speculation_harm_nobody(start):
    digits = Constraint("regex", "(12345 ){6}", "p")
    requests = [
        request("a"),
        request("b", constraint=digits),
        request("nan", constraint=digits),
        request("base", constraint=Constraint("json", {"$ref": "#"}, "p")),
    ]
    free, held, damaged, hopeless = together(start(speculation=True), requests)
    assert free.tokens == alone(start(), requests[0]).tokens
    assert held.text == "12345 " * 6
    assert (type(damaged), type(hopeless)) == (ModelFault, InvalidRequest)


def test_sampling_defaults_come_from_the_generation_config(start, folder, tmp_path):
    base = shutil.copytree(folder / "base", tmp_path / "base")
    (base / "generation_config.json").write_text('{"top_k": 1, "temperature": 99, "top_p": null}')
    generator = start(base, {})
    unsaid = request(sampling=SamplingParams(), unset=frozenset({"top_k", "temperature", "top_p"}))
    assert alone(generator, unsaid).tokens == alone(generator, request()).tokens


def test_a_generation_config_can_ask_for_greedy_answers_without_some_tokens_or_texts(start, folder, tmp_path):
    plain, own = alone(start(), request("a")), shutil.copytree(folder / "a", tmp_path / "own")

    def answer_with(**config):
        (own / "generation_config.json").write_text(json.dumps({"do_sample": False} | config))
        unset = request("own", sampling=SamplingParams(), unset=frozenset({"temperature"}))
        return alone(start(adapters={"own": own}), unset)

    stopped = answer_with(stop_strings=plain.text[30:40])
    assert (stopped.text, stopped.finish) == (plain.text[:30], "stop")
    assert plain.tokens[0] not in answer_with(suppress_tokens=plain.tokens[:1]).tokens


def test_an_end_token_has_its_logprob_too(start):
    ending = request(sampling=SamplingParams(0, logit_bias={2: 100}), logprobs=1, echo=True, max_tokens=1)
    answer = alone(start(), ending)
    assert [entry.token_id for delta in answer.deltas for entry in delta.logprobs] == [*PROMPT, 2]
    assert answer.finish == "stop"
