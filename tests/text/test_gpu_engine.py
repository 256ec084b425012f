"""What the engine does only on a GPU: drawing tokens there, and living with its faults."""

from dataclasses import replace

import pytest
import torch

from app.engine import loading
from app.engine.batch import ScheduledBatch
from app.engine.model_runner import DecoderSpec, LocalModelRunner
from app.errors import ModelFault, ReplicaLost
from app.kernels.reference import ReferenceKernels
from app.messages import Constraint, SamplingParams
from tests.checkpoints import add_tokenizer
from tests.models.families import save_family
from tests.text.asking import NAMES, PROMPT, alone, request, together

SAMPLED = SamplingParams(temperature=0.9, top_p=0.9, top_k=40, repetition_penalty=1.2, seed=5)


def mixed(**options):
    return [
        request(name, PROMPT[index:], sampling, max_tokens=12, **options)
        for index, name in enumerate(NAMES)
        for sampling in (SamplingParams(temperature=0), SAMPLED)
    ]


@pytest.fixture
def on_device(start, monkeypatch):
    def on_device(**config):
        monkeypatch.setattr(ReferenceKernels, "samples_on_device", True)
        return start(runtime="torch", **config)

    return on_device


def tokens(answers):
    return [answer.tokens for answer in answers]


@pytest.mark.parametrize("speculation", [False, True])
def test_tokens_sampled_on_the_device_are_those_of_the_host(start, on_device, speculation):
    repeating = request(prompt=[7, 8, 9] * 9, sampling=SamplingParams(temperature=0, logit_bias={7: 100}))
    digits = request(prompt=[33] * 9, max_tokens=12, constraint=Constraint("regex", "1{20}", "regex"))
    requests = [*mixed(), repeating, digits]
    wanted = together(start(), requests)
    generator = on_device(speculation=speculation)
    assert tokens(together(generator, requests)) == tokens(wanted)
    assert (generator.stats()["accepted_tokens"] > 0) == speculation


def test_stops_grammars_and_logprobs_are_those_of_the_host_although_the_next_batch_starts_first(
    start, on_device
):
    host = start(runtime="torch")
    plain = alone(host, request(max_tokens=12))
    requests = [
        request(max_tokens=12, stop_token_ids=(plain.tokens[4],)),
        request(max_tokens=12, stop=("".join(delta.text for delta in plain.deltas[5:7]),)),
        request("a", sampling=SAMPLED, constraint=Constraint("regex", "[a-c]{3}-[0-9]{4}", "regex")),
        request("b", sampling=SAMPLED, max_tokens=12, logprobs=2),
    ]
    wanted, generator = together(host, requests), on_device(power_percent=90)
    answers = together(generator, requests)
    assert [answer.finish for answer in answers] == ["stop", "stop", "stop", "length"]
    assert [(each.tokens, each.text) for each in answers] == [(each.tokens, each.text) for each in wanted]
    assert logprobs(answers[-1]) == pytest.approx(logprobs(wanted[-1]), abs=1e-3)


def logprobs(answer):
    return [each.logprob for delta in answer.deltas for each in delta.logprobs][1:]


def test_logits_come_to_the_host_only_for_logprobs_and_faults(start, on_device, monkeypatch):
    scored = request(max_tokens=3, logprobs=2, echo=True)
    wanted, generator, fetched = alone(start(arithmetic="exact"), scored), on_device(), []
    fetch = ScheduledBatch.host_logits
    monkeypatch.setattr(ScheduledBatch, "host_logits", lambda *args: fetched.append(args) or fetch(*args))
    together(generator, mixed())
    assert not fetched

    answer, damaged = together(generator, [scored, request("nan")])
    assert logprobs(answer) == pytest.approx(logprobs(wanted), abs=1e-3)
    assert isinstance(damaged, ModelFault) and "not finite" in damaged.message


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4", "deepseek v4"])
def test_a_gpu_compiles_prefill_as_it_loads_and_keeps_nothing_of_that(tmp_path, start, monkeypatch, family):
    base, sizes = add_tokenizer(save_family(tmp_path, family, vocab_size=49152)), []
    config = {"runtime": "torch", "context_length": 200, "kv_cache_gb": 0.01}
    wanted, describe = alone(start(base, {}, **config), request(max_tokens=3)), DecoderSpec.from_decoder
    monkeypatch.setattr(DecoderSpec, "from_decoder", lambda each: replace(describe(each), devices=("cuda",)))
    fail_steps(monkeypatch, None, lambda tokens: sizes.append(len(tokens)))
    generator = start(base, {}, **config)
    assert sizes == [1, loading.WARM_UP_TOKENS[0], 200]
    assert alone(generator, request(max_tokens=3)) == wanted


def fail_steps(monkeypatch, error, when):
    start = LocalModelRunner.execute_model

    def failing(self, inputs):
        logits = start(self, inputs)  # so that it has written some KV
        if when(inputs.token_ids):
            raise error
        return logits

    monkeypatch.setattr(LocalModelRunner, "execute_model", failing)


@pytest.mark.parametrize("most_rows", [40, 3, 1])
def test_steps_that_run_out_of_memory_are_made_smaller_and_lose_nothing(start, monkeypatch, most_rows):
    wanted, generator = together(start(), mixed()), start(speculation=True)
    fail_steps(monkeypatch, torch.OutOfMemoryError(), lambda tokens: len(tokens) > most_rows)
    assert tokens(together(generator, mixed())) == tokens(wanted)


def test_a_row_that_never_fits_fails_its_own_request_and_steps_grow_again(start, monkeypatch):
    generator, sizes = start(), []
    fail_steps(monkeypatch, torch.OutOfMemoryError(), lambda tokens: sizes.append(len(tokens)) or 5 in tokens)
    failed, served = together(
        generator, [request(prompt=[4, 5, 6]), request(max_tokens=150, ignore_eos=True)]
    )
    assert isinstance(failed, ModelFault) and "OutOfMemoryError" in failed.message
    assert served.finish == "length"
    sizes.clear()
    alone(generator, request(prompt=list(range(200, 400)), max_tokens=1))
    assert sizes[0] == 128


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_fault_of_the_gpu_stops_the_engine_so_that_another_replica_takes_over(start, monkeypatch):
    generator = start()
    fail_steps(monkeypatch, torch.AcceleratorError("an illegal memory access"), lambda tokens: True)
    with pytest.raises(ReplicaLost):
        alone(generator, request())
    generator.close()
    with pytest.raises(ReplicaLost):
        generator.check_health()
