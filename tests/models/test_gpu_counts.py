"""What keeps each native family fast on a GPU, shown by counting launches, waits and bytes."""

from copy import copy
from dataclasses import replace
from functools import cache
from itertools import cycle
from unittest import mock

import pytest
import torch

from tests.kernels.counting_gpu import META, CountingGpu  # isort: skip (it skips where there is no Triton)

from app.engine.core import EngineCore
from app.engine.kv_cache.sizing import plan_cache
from app.engine.model_runner import LocalModelRunner
from app.engine.request import EngineRequest
from app.engine.sampler import Sampler
from app.engine.scheduler import Scheduler
from app.engine.sequence import PrefixCacheKey, Sequence
from app.kernels.cuda import CudaKernels
from app.kernels.interface import Span
from app.kernels.reference import ReferenceKernels
from app.lora.loading import load_adapter
from app.messages import SamplingParams
from app.models.interface import LoadOptions, ModelInput
from app.models.registry import NATIVE_MODELS, load_decoder
from app.quantization import quantizers
from tests.checkpoints import save_adapter, save_weights
from tests.models.families import FAMILIES, RECURRENT, family_config, save_family
from tests.models.parity import load
from tests.models.test_families import every_linear_layer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")

CONTEXT = 8192
PLAIN = ["llama", "mistral", "qwen2", "qwen3"]
SAMPLINGS = [
    SamplingParams(temperature=0),
    SamplingParams(top_k=40, top_p=0.9, repetition_penalty=1.1),
    SamplingParams(top_p=0.9, min_p=0.1, logit_bias={3: 1}),
]


@pytest.fixture
def gpu(monkeypatch):
    with CountingGpu(monkeypatch) as gpu:
        yield gpu


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Return a family's folder, and those of a LoRA on all that it has and of a DoRA."""

    @cache
    def saved(family):
        folder = tmp_path_factory.mktemp("model")
        architecture, config = family_config(family) if family in FAMILIES else (family, {"vocab_size": 301})
        base = save_weights(folder / "base", architecture, **config)
        lora = save_adapter(folder / "lora", base, **every_linear_layer(base))
        return (
            base,
            lora,
            save_adapter(
                folder / "dora", base, target_modules=["o_proj", "out_proj", "o_b_proj"], use_dora=True
            ),
        )

    return saved


def decode_step(gpu, runner, kv_cache, loras, num_sequences):
    """Count one whole step of the engine, in which every request has a mask and wants logprobs."""
    core, requests = EngineCore(runner, Scheduler(kv_cache, CONTEXT), None, None), []
    listener = mock.Mock(next_mask=lambda: torch.ones(301, dtype=torch.bool).numpy(), on_error=pytest.fail)
    for _, lora, sampling in zip(range(num_sequences), cycle(loras), cycle(SAMPLINGS)):
        sequence = Sequence([5], PrefixCacheKey(str(id(lora))), 9, lora)
        requests.append(EngineRequest(sequence, Sampler(sampling, 1), listener))
        core.add_request(requests[-1])
    with gpu.count() as counts:
        core.step()
    for request in requests:
        assert len(request.sequence.tokens) == 2
        core.remove_request(request)
    return counts


def forward(gpu, decoder, spans):
    spans = [replace(span, state_slots=[0] * (span.length + 1) * bool(decoder.state_bytes)) for span in spans]
    with gpu.count() as counts:
        decoder.forward_on_device(ModelInput([5] * sum(span.length for span in spans), spans, [0]))
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("quantization", [None, "int4"], ids=["float", "4-bit"])
@pytest.mark.parametrize("family", [*PLAIN, *FAMILIES])
def test_no_slow_cliff(saved, monkeypatch, family, quantization):
    base, *adapters = saved(family)
    monkeypatch.setattr(quantizers, "_int4_bits", lambda *_: 4)  # narrow matrices would get more
    with CountingGpu(monkeypatch) as gpu:
        decoder = load_decoder(base, CudaKernels(META, torch.bfloat16), LoadOptions(quantization))
        runner = LocalModelRunner(decoder)
        kv_cache, *pool_sizes, _ = plan_cache(runner.spec, 0.02, 0, 64, 1, CONTEXT)
        assert runner.allocate_kv_cache(CONTEXT, kv_cache.num_blocks, *pool_sizes) == []
        lora, dora = (load_adapter(folder, decoder).lora for folder in adapters)
        many = [replace(lora, packed_lora=copy(lora.packed_lora)) for _ in range(30)]

        few, full = (
            decode_step(gpu, runner, kv_cache, loras, count)
            for loras, count in [([None, lora, dora], 9), ([None, dora, *many], 64)]
        )
        assert few.replays == full.replays == 1
        assert few.waits == full.waits == 1
        assert full.launches.total() <= few.launches.total(), full.launches - few.launches
        assert not quantization or few.launches["_multiply"] >= 4

        def run(start, length):
            return forward(gpu, decoder, [Span(start, length, range(512), each) for each in (lora, dora)])

        short, long, late = run(0, 100), run(0, 1000), run(7000, 100)
        assert short.waits == long.waits == 0
        eager = [Span(9, 1, [0], replace(lora, parameters={"model.norm.weight": torch.ones(72)}))] * 3
        assert forward(gpu, decoder, eager).replays == 0  # its metadata is padded, and its rows are not
        assert long.launches.total() <= short.launches.total(), long.launches - short.launches
        if family == "deepseek v4":  # it keeps a score for each compressed entry, in chunks of a bounded size
            return
        assert long.allocated < 11 * short.allocated
        assert late.allocated - short.allocated < 2 * 8 * 512  # only the two block tables are longer


def test_every_native_model_is_counted():
    counted = {NATIVE_MODELS[each] for each in [*PLAIN, *(each for each, _ in FAMILIES.values())]}
    others = {model.__name__ for model in set(NATIVE_MODELS.values()) - counted}
    assert others == {"Qwen3VLModel", "Qwen3VLMoeModel"}  # without an image, they run as Qwen3


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.tolist(),
        lambda x: bool(x[0]),
        lambda x: x.cpu(),
        lambda x: x[torch.arange(2)],
        lambda x: torch.tensor([1], device=x.device),
    ],
)
def test_the_count_sees_each_way_of_waiting(gpu, wait):
    x = torch.empty(3, device=META)
    with gpu.count() as counts:
        wait(x)
    assert counts.waits == 1


@pytest.mark.parametrize("family", RECURRENT)
def test_portable_recurrent_layers_launch_by_chunk_and_decode_all_sequences_at_once(
    tmp_path, monkeypatch, family
):
    base = save_family(tmp_path, family)
    with CountingGpu(monkeypatch) as gpu:
        decoder = load(base, ReferenceKernels(META, torch.float32))
        decoder.kernels.attention = lambda qkv, cache, *_: qkv[:, : cache.spec.q_size]  # it loops

        def launches(length, count):
            return forward(gpu, decoder, [Span(1, length, [0])] * count).launches.total()

        assert launches(1, 2) == launches(1, 32) < launches(2, 2)
        assert launches(2, 1) == launches(64, 1)
