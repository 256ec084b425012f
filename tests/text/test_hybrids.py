"""Models with recurrent or sliding-window layers write the same text, whatever the engine does on the way."""

from functools import cache, partial

import pytest

from app.errors import LoadError
from app.kernels.cpu.backend import CpuKernels
from app.messages import Attempt, Progress
from tests.checkpoints import add_tokenizer, save_adapter
from tests.models.families import RECURRENT, save_family
from tests.models.parity import expected
from tests.text.asking import PROMPT, alone, request, together

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
FAMILIES = [*RECURRENT, "deepseek v4", "gemma4", "gpt-oss", "mixtral"]  # the last has a window in every layer
NEW_TOKENS = 40
# Room for two prompts, but not for both outputs. The block size is 16 with AVX2, and 32 with AVX-512.
TIGHT_CACHE_BYTES = {"qwen3.5": {16: 140_000, 32: 150_000}, "gpt-oss": {16: 56_000, 32: 76_000}}
TIGHT_CACHE_BYTES["deepseek v4"] = {16: 70_000, 32: 74_000}


class Model:
    def __init__(self, folder, family):
        self.base = add_tokenizer(
            save_family(folder / "base", family, vocab_size=3001, tie_word_embeddings=False)
        )
        self.adapters = {"a": save_adapter(folder / "a", self.base)}
        self._checked = {}

    def check(self, answers, names=("base", "a")):
        """Each is transformers' greedy text."""
        for answer, name in zip(answers, names, strict=True):
            if name not in self._checked:
                logits = expected(self.base, self.adapters.get(name), PROMPT + answer.tokens[:-1])
                self._checked[name] = logits[-NEW_TOKENS:].argmax(dim=1).tolist()
            assert answer.tokens == self._checked[name]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda family: Model(tmp_path_factory.mktemp("hybrid"), family))


@pytest.fixture
def start(start):
    return partial(start, arithmetic="exact")  # as transformers computes


def both(generator):
    return together(generator, [request(name, max_tokens=NEW_TOKENS) for name in ("base", "a")])


@pytest.mark.parametrize("family", FAMILIES)
def test_in_chunks_from_the_prefix_cache_with_drafts_and_from_disk(start, models, tmp_path, family):
    model = models(family)
    config = {"max_batch_tokens": 13, "disk_cache": {"path": str(tmp_path)}, "kv_cache_gb": 0.01}
    generator = start(model.base, model.adapters, speculation={"draft_model": str(model.base)}, **config)
    generator._core._core._speculator._drafter.cost = 0.1  # as if it were small
    cold, warm = both(generator), both(generator)
    stats = generator.stats()
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]  # the draft model lacks the adapter
    assert stats.keys() & {"state_slots_total", "window_blocks_total"}
    generator.close()

    restarted = start(model.base, model.adapters, **config)
    restored = both(restarted)
    assert restarted.stats()["disk_blocks_restored"] > 0
    assert [answer.cached for answer in cold + warm + restored] == [0, 0, 64, 64, 64, 64]
    model.check(cold + warm + restored, ["base", "a"] * 3)


@pytest.mark.parametrize("family", TIGHT_CACHE_BYTES)
def test_after_preemption_and_after_a_failover(start, models, family):
    model, cache_bytes = models(family), TIGHT_CACHE_BYTES[family][CpuKernels.block_size]
    generator = start(model.base, model.adapters, kv_cache_gb=cache_bytes / 2**30, max_batch_tokens=13)
    alone(generator, request("a", [1], max_tokens=1))  # so that the two need not wait for it to load
    model.check(answers := both(generator))
    assert generator.stats()["preemptions"] > 0

    resumed = request(
        "a", max_tokens=NEW_TOKENS, attempt=Attempt(progress={0: Progress(answers[1].tokens[:17])})
    )
    assert (
        alone(start(model.base, model.adapters, kv_cache_gb=0.01), resumed).tokens == answers[1].tokens[17:]
    )


@pytest.mark.parametrize("family", ["granite with mamba", "gpt-oss", "deepseek v4"])
def test_split_into_pipeline_stages(start, models, family):
    model = models(family)
    model.check(
        both(start(model.base, model.adapters, pipeline_stages=2, max_batch_tokens=13, kv_cache_gb=0.01))
    )


def test_freeing_the_window_makes_room_for_a_longer_context(start, models):
    model, gb = models("gpt-oss"), 1024 * 2 * 192 / 2**30  # 1,024 tokens in both layers
    assert start(model.base, {}, kv_cache_gb=gb).info.max_length == 1536


def test_a_cache_too_small_for_the_state_is_refused(start, models):
    with pytest.raises(LoadError, match="too little for this model's state"):
        start(models("qwen3.5").base, {}, kv_cache_gb=1e-5)
