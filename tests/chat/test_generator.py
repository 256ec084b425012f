"""The whole generator in one process: an answer must not depend on what else the engine is doing."""

import asyncio
import shutil
from dataclasses import dataclass

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from app.chat.generator import TextGenerator
from app.config import GeneratorConfig
from app.errors import ContextLengthExceeded, InvalidRequest, LoadError, ModelFault, ModelIdentityMismatch
from app.messages import Chat, GenerateRequest, Sampling, Target, Text
from app.sources import fetch
from tests.checkpoints import SMOLLM, save_adapter, save_decoder

NAMES = ["base", "a", "b"]
PROMPT = list(range(100, 170))
GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_decoder(folder / "base")
    save_adapter(folder / "a", folder / "base", seed=1)
    save_adapter(folder / "b", folder / "base", seed=2, r=3, use_rslora=True)
    weights = shutil.copytree(folder / "a", folder / "nan") / "adapter_model.safetensors"
    save_file({name: tensor * torch.nan for name, tensor in load_file(weights).items()}, weights)
    return folder


@pytest.fixture
def start(folder):
    started = []

    def start(base=folder / "base", adapters=None, **config):
        adapters = {name: folder / name for name in ("a", "b", "nan")} if adapters is None else adapters
        started.append(TextGenerator("base", GeneratorConfig(source=str(base), **config), base, adapters, 2))
        return started[-1]

    yield start
    for generator in started:
        generator.close()


@dataclass
class Answer:
    cached: int
    tokens: list
    text: str
    finish: str


def request(model="base", prompt=PROMPT, sampling=GREEDY, max_tokens=40, **options):
    return GenerateRequest(Target(model), prompt, sampling, max_tokens, **options)


async def answer(generator, request):
    started, *deltas = [event async for event in generator.generate(request)]
    tokens = [token for delta in deltas for token in delta.token_ids]
    return Answer(started.cached_tokens, tokens, "".join(d.text for d in deltas), deltas[-1].finish_reason)


def alone(generator, request):
    return asyncio.run(answer(generator, request))


def together(generator, requests):
    async def run():
        return await asyncio.gather(*(answer(generator, r) for r in requests), return_exceptions=True)

    return asyncio.run(run())


def test_greedy_text_is_that_of_peft(start, folder):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder / "base"), folder / "b")
    theirs = model.generate(input_ids=torch.tensor([PROMPT]), max_new_tokens=40, do_sample=False)
    assert alone(start(), request("b")).tokens == theirs[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(seed=7, top_p=0.9, frequency_penalty=0.5)])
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

    cramped = start(kv_cache_gb=512 * 384 / 2**30)
    assert [one.tokens for one in together(cramped, requests)] == wanted
    assert cramped.stats()["preemptions"] > 0


def test_a_real_model_answers_and_stops(start):
    generator = start(fetch(SMOLLM), {})
    question = Chat([{"role": "user", "content": "What is the capital of France?"}])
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
        alone(generator, request(prompt=Text("a" * 50_000_000)))
    with pytest.raises(InvalidRequest, match="empty"):
        alone(generator, request(prompt=Text("")))


def test_the_context_is_never_larger_than_the_kv_pool(start):
    small = 64 * 384 / 2**30
    generator = start(kv_cache_gb=small)
    assert "holds 64 tokens" in generator.info.warnings[0]
    with pytest.raises(ContextLengthExceeded):
        alone(generator, request())
    with pytest.raises(LoadError, match="kv_cache_gb"):
        start(kv_cache_gb=small, context_length=128)


def test_a_request_for_other_weights_is_refused(start):
    generator = start()
    for target in (Target("c"), Target("a", generator.info.adapters["b"])):
        with pytest.raises(ModelIdentityMismatch):
            alone(generator, GenerateRequest(target, PROMPT))


def test_fingerprints_follow_content_not_names(start, folder, tmp_path):
    first = start().info
    moved = start(shutil.copytree(folder / "base", tmp_path / "copy"), {"a": folder / "b"}).info
    assert (moved.fingerprint, moved.adapters["a"]) == (first.fingerprint, first.adapters["b"])
    assert "was trained on" in moved.warnings[0]
    other = start(save_decoder(tmp_path / "other", seed=1)).info
    assert not {other.fingerprint, *other.adapters.values()} & {first.fingerprint, *first.adapters.values()}


def test_an_adapter_brings_its_own_template(start, folder, tmp_path):
    own = shutil.copytree(folder / "a", tmp_path / "own")
    (own / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    generator, target = start(adapters={"own": own}), Target("own")
    ids = asyncio.run(generator.tokenize(target, Chat([{"role": "user", "content": "why"}])))
    assert asyncio.run(generator.detokenize(target, ids)) == "Q: why"


def test_half_precision_runs_on_the_reference_kernels(start):
    generator = start(dtype="bfloat16")
    assert (generator.info.runtime, generator.info.dtype) == ("torch", "bfloat16")
    assert len(alone(generator, request("a")).tokens) == 40
