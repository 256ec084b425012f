"""A model in stages against the same model whole, through the engine."""

import shutil
import threading
from concurrent.futures import Future

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from app.config import GeneratorConfig
from app.engine import engine_thread
from app.engine.kv_cache.manager import KVCacheManager
from app.engine.loading import load_base_model
from app.engine.pipeline.executor import ThreadStageExecutor
from app.engine.pipeline.stage import PipelineStage
from app.engine.request import EngineRequest
from app.engine.sampler import Sampler
from app.engine.scheduler import Scheduler
from app.engine.sequence import PrefixCacheKey, Sequence
from app.errors import LoadError, ModelFault, ModelIdentityMismatch, ReplicaLost
from app.kernels.reference import ReferenceKernels
from app.messages import AdapterFiles, SamplingParams
from app.models.native import NativeDecoder
from app.sources.adapter_files import adapter_digest
from tests.checkpoints import save_adapter, save_weights
from tests.servers import eventually

SHAPE = {"vocab_size": 300, "num_hidden_layers": 6}
ADAPTERS = {
    "plain": {},
    "early": {"target_modules": ["q_proj"], "layers_to_transform": [0]},  # nothing for the later stages
    "rich": {
        "use_dora": True,
        "target_modules": ["v_proj", "down_proj"],
        "modules_to_save": ["embed_tokens", "lm_head", "norm", "input_layernorm"],
        "vocab_size": 310,
    },
}
TEXT = np.random.default_rng(0).integers(300, size=400).tolist()
# The longest is read in several chunks.
REQUESTS = [(None, TEXT[:300]), ("plain", TEXT[:70]), ("early", TEXT[5:25]), ("rich", [305, *TEXT[:40]])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    save_weights(folder / "base", "qwen3", **SHAPE)
    for seed, (name, options) in enumerate(ADAPTERS.items()):
        save_adapter(folder / name, folder / "base", seed, **options)
    return folder


class RecordingListener:
    """A request listener that keeps every row of logits."""

    def __init__(self, length):
        self.rows, self.cached, self.outcome, self._length = [], None, Future(), length

    def on_start(self, cached_tokens):
        self.cached = cached_tokens

    def next_mask(self):
        return None

    def on_token(self, token, logits):
        self.rows.append(logits)
        if len(self.rows) == self._length:
            self.outcome.set_result(np.stack(self.rows))
        return not self.outcome.done()

    def on_error(self, error):
        self.outcome.set_exception(error)


class HoldingExecutor(ThreadStageExecutor):
    """An executor whose results can be held back, so that batches stay in flight."""

    held = None

    def forward(self, batch):
        logits = super().forward(batch)
        if (held := self.held) is None:
            return logits
        held.append((logits, late := Future()))
        return late

    def release(self):
        held, self.held = self.held, None
        for logits, late in held:
            late.set_result(logits.result())


class RunningEngine:
    def __init__(self, folder, base, **settings):
        config = GeneratorConfig(source=str(base), **{"kv_cache_gb": 0.002} | settings)
        self.folder, self.executor = folder, HoldingExecutor(config, base, 1)
        self.base = load_base_model(config, base, 1, executor=self.executor)
        self.engine = self.base.start_engine()

    def adapter(self, name):
        path = self.folder / name
        return self.base.runner.load_adapter(
            path, AdapterFiles("base", str(path), None, adapter_digest(path))
        )

    def submit(self, requests, length=12):
        submitted = []
        for name, prompt in requests:
            lora, size = ((each := self.adapter(name)).lora, each.vocab_size) if name else (None, 300)
            key, sampler = name or "base", Sampler(SamplingParams(temperature=0), 0)
            sequence = Sequence(list(prompt), PrefixCacheKey(key), len(prompt) + length, lora)
            submitted.append(EngineRequest(sequence, sampler, RecordingListener(length), size))
        for request in submitted:
            self.engine.submit(request)
        return submitted

    def logits(self, requests, length=12):
        return results(self.submit(requests, length))

    def hold(self, requests, batches):
        """Submit, and wait until so many batches are in flight."""
        self.executor.held = []
        submitted = self.submit(requests)
        eventually(lambda: len(self.executor.held) == batches, pause=0.005)
        return submitted


def results(submitted):
    return [request.listener.outcome.result(60) for request in submitted]


def assert_same(ours, theirs, tolerance=1e-4):
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one, other, atol=tolerance)


@pytest.fixture
def serve(folder):
    served = []

    def serve(stages=(), base=folder / "base", **settings):
        served.append(RunningEngine(folder, base, pipeline_stages=stages or [], **settings))
        return served[-1]

    yield serve
    for each in served:
        each.engine.close()


@pytest.fixture(scope="module")
def whole(folder):
    served = RunningEngine(folder, folder / "base")
    yield served
    served.engine.close()


@pytest.fixture(scope="module")
def expected(whole):
    return whole.logits(REQUESTS)


@pytest.mark.parametrize("stages", [2, 3, [{"layers": [0, 0]}, {"layers": [1, 5]}]])
def test_stages_give_the_logits_and_the_fingerprint_of_the_whole(serve, whole, expected, stages):
    split = serve(stages)
    assert_same(split.logits(REQUESTS), expected)
    assert (split.base.fingerprint, split.base.context_length) == (
        whole.base.fingerprint,
        whole.base.context_length,
    )
    again = split.submit(REQUESTS[:2])
    assert_same(results(again), expected[:2])
    assert all(request.listener.cached >= 64 for request in again)


def test_tied_embeddings_serve_the_first_and_last_stage(serve, folder):
    base = save_weights(folder / "tied", tie_word_embeddings=True, **SHAPE)
    save_adapter(folder / "tokens", base, trainable_token_indices=TEXT[:3], target_modules=["q_proj"])
    requests = [(None, TEXT[:20]), ("tokens", TEXT[:20])]
    assert_same(serve(3, base).logits(requests), serve(base=base).logits(requests))


def test_draft_tokens_are_verified_through_the_stages(serve, whole):
    split, requests = serve(2, speculation=True), [(None, TEXT[:8] * 4), (None, TEXT[:30])]
    assert_same(split.logits(requests, 80), whole.logits(requests, 80))
    assert split.engine.stats()["drafted_tokens"]


@pytest.mark.parametrize("stages", [2, 3])
def test_each_stage_holds_its_shard_until_the_adapter_is_released(serve, whole, stages):
    split = serve(stages)
    total = serve(1).base.runner.stages["0-5"].weight_bytes
    shares = [stage.weight_bytes / total for stage in split.base.runner.stages.values()]
    assert sum(shares) == pytest.approx(1) and shares == pytest.approx([1 / stages] * stages, abs=0.06)

    adapter = split.adapter("plain")
    assert adapter.nbytes == pytest.approx(whole.adapter("plain").nbytes, rel=0.05)
    assert [list(stage.adapters) for stage in split.executor.stages.values()] == [[0]] * stages
    del adapter
    split.adapter("early")
    assert [list(stage.adapters) for stage in split.executor.stages.values()] == [[1]] * stages


def test_stages_may_differ_in_dtype_and_block_size(serve, whole, monkeypatch):
    monkeypatch.setattr(ReferenceKernels, "block_size", 12)
    mixed = serve([{"layers": [0, 4]}, {"layers": [5, 5], "dtype": "float16"}], arithmetic="exact")
    spec = mixed.base.runner.spec
    assert (spec.runtime, spec.dtype) == ("numba+torch", "float32 in layers 0-4, float16 in layers 5")
    assert mixed.base.fingerprint != whole.base.fingerprint
    assert_same(mixed.logits(REQUESTS, 1), whole.logits(REQUESTS, 1), tolerance=0.05)


def test_preemption_changes_nothing(serve, whole):
    split = serve(3, kv_cache_gb=0.000075)  # about 128 tokens
    requests = [(name, TEXT[seed : seed + 20]) for seed, name in enumerate([None, "plain", "rich", None])]
    assert_same(split.logits(requests, 50), whole.logits(requests, 50))
    assert split.engine.stats()["preemptions"]


def test_a_stage_that_runs_out_of_memory_gets_smaller_batches(serve, expected, monkeypatch):
    split, compute = serve(3), PipelineStage._compute

    def compute_with_little_memory(stage, batch, hidden):
        if hidden is not None and len(batch.token_ids) > 20:
            raise torch.OutOfMemoryError
        return compute(stage, batch, hidden)

    monkeypatch.setattr(PipelineStage, "_compute", compute_with_little_memory)
    assert_same(split.logits(REQUESTS), expected)


def test_a_request_cancelled_in_flight_leaves_its_blocks_to_the_next(serve, expected):
    split = serve(3)
    [cancelled] = split.hold(REQUESTS[:1], batches=3)  # the chunks of one prompt follow each other
    split.engine.cancel(cancelled)
    submitted = split.submit(REQUESTS)
    eventually(lambda: split.engine.stats()["waiting"] == len(submitted), pause=0.005)
    split.executor.release()
    assert_same(results(submitted), expected)
    assert not cancelled.listener.rows and submitted[0].listener.cached == 0
    eventually(lambda: split.engine.stats()["kv_blocks_used"] == 0, pause=0.005)


def test_a_failed_batch_fails_only_its_requests(serve, expected, monkeypatch):
    split = serve(3)
    with monkeypatch.context() as patch, pytest.raises(ModelFault, match="ZeroDivisionError"):
        patch.setattr(NativeDecoder, "forward_on_device", lambda *_: 1 / 0)
        split.logits(REQUESTS[2:3])
    assert_same(split.logits(REQUESTS[2:3]), expected[2:3])


def test_the_requests_of_a_dead_stage_are_lost(serve):
    split = serve(2)
    submitted = split.hold(REQUESTS[1:2], batches=1)
    split.executor.held[0][1].set_exception(ReplicaLost("A stage died."))
    with pytest.raises(ReplicaLost, match="A stage died"):
        results(submitted)


def test_decoding_sequences_are_spread_over_the_batches_in_flight():
    scheduler = Scheduler(KVCacheManager(16, block_size=4), prefill_budget=8, max_in_flight=3)
    for token in range(6):
        scheduler.add(Sequence([token], PrefixCacheKey("base"), max_length=4))
    scheduler.schedule()  # admits them
    batches = []
    while batch := scheduler.schedule():
        batches.append([sequence.tokens[0] for sequence in batch])
        for sequence, count in batch.items():
            sequence.num_in_flight_tokens += count
    assert batches == [[0, 1], [2, 3], [4, 5]]


def test_an_engine_that_is_stuck_or_stopped_is_unhealthy_and_loses_its_requests(serve, monkeypatch):
    served, entered, go_on = serve(), threading.Event(), threading.Event()
    monkeypatch.setattr(engine_thread, "STEP_TIMEOUT_S", -1)
    served.engine.check_health()  # however long it is idle

    forward = NativeDecoder.forward
    monkeypatch.setattr(
        NativeDecoder, "forward", lambda *a: entered.set() or (go_on.wait(60) and forward(*a))
    )
    submitted = served.submit(REQUESTS[:1], length=1000)
    entered.wait(60)
    with pytest.raises(ReplicaLost, match="stuck"):
        served.engine.check_health()
    go_on.set()
    served.engine.close()
    for fails in (served.engine.check_health, lambda: results(submitted)):
        with pytest.raises(ReplicaLost, match="stopped"):
            fails()


@pytest.mark.parametrize(
    ("stages", "complaint"),
    [
        (7, "7 stages, and this model only 6 layers"),
        ([{"layers": [0, 1]}, {"layers": [2, 4]}], "ends at layer 4, but this model's last is 5"),
        ([{"layers": [0, 6]}], "ends at layer 6"),
    ],
)
def test_stages_that_do_not_match_the_model_are_refused(serve, stages, complaint):
    with pytest.raises(LoadError, match=complaint):
        serve(stages)


def test_other_architectures_are_refused(serve, folder):
    with pytest.raises(LoadError, match="cannot split this 'llama' model"):
        serve(2, save_weights(folder / "gelu", hidden_act="gelu", **SHAPE))


def test_a_stage_with_other_files_is_refused(folder):
    other = save_weights(folder / "other", "qwen3", seed=1, **SHAPE)
    config = GeneratorConfig(source="base", pipeline_stages=2)
    with pytest.raises(LoadError, match="layers 0-2 has other files"):
        load_base_model(config, folder / "base", 1, executor=ThreadStageExecutor(config, other, 1))


def test_an_adapter_that_one_stage_refuses_stays_in_none(serve, folder):
    split, path = serve(2), shutil.copytree(folder / "plain", folder / "odd") / "adapter_model.safetensors"
    tensors, name = load_file(path), "base_model.model.model.layers.5.mlp.up_proj"
    save_file(tensors | {f"{name}.extra": tensors[f"{name}.lora_A.weight"].clone()}, path)
    with pytest.raises(LoadError, match=r"unused: model\.layers\.5\.mlp\.up_proj\.extra"):
        split.adapter("odd")
    with pytest.raises(ModelIdentityMismatch):
        split.base.runner.load_adapter(folder, AdapterFiles("base", str(folder / "plain"), None, "another"))
    split.adapter("early")
    assert [list(stage.adapters) for stage in split.executor.stages.values()] == [[2], [2]]
