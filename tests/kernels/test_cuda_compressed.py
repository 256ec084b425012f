"""DeepSeek-V4 on the Triton kernels, against their definition in torch and against transformers."""

import pytest
import torch

from tests.kernels.triton_device import DEVICE  # isort: skip (it skips the module where there is no Triton)

from app.kernels.compressed import CompressedKernels, EntryCache
from app.kernels.compressed_selection import HeadSizes, compressed_kernels_for
from app.kernels.cuda import CudaKernels, attention, compressed
from app.kernels.cuda.graphs import CudaGraphRunner
from app.kernels.interface import Span
from app.lora.loading import load_adapter
from tests.checkpoints import save_adapter
from tests.models.families import save_family
from tests.models.parity import TOKENS, expected, load, run_together

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter takes milliseconds for each."""
    monkeypatch.setattr(attention, "TARGET_PROGRAMS", 4)
    monkeypatch.setattr(compressed, "TARGET_PROGRAMS", 4)


def test_the_best_entries_are_chosen_in_chunks_and_of_equal_ones_the_oldest(monkeypatch):
    monkeypatch.setattr(compressed, "SELECT_BLOCK", 64)
    monkeypatch.setattr(compressed, "MAX_SCRATCH", 300)
    torch.manual_seed(0)
    kernels, tested = CudaKernels(DEVICE, torch.float32), compressed.CudaCompressedKernels()
    spans = [Span(598, 3, range(38), None, (), [0] * 4)]
    q, weights, keys = (torch.randint(-2, 3, each).float() for each in [(3, 2, 4), (3, 2), (152, 4)])
    layout, cache = (
        tested.layout(kernels, spans, kernels.build_metadata(spans)),
        EntryCache(keys.to(DEVICE), 4, 152),
    )
    chosen = tested.select(q.to(DEVICE), weights.to(DEVICE), cache, 70, layout)

    for own, scores, count in zip(
        chosen, (weights[:, None] @ (q @ keys.T).relu())[:, 0], [149, 150, 150], strict=True
    ):
        assert own.tolist() == sorted(scores[:count].argsort(descending=True, stable=True)[:70].tolist())


def test_a_wrong_kernel_fails_the_self_check(monkeypatch):
    kernels, sizes = CudaKernels(DEVICE, torch.float16, torch.int8), HeadSizes(3, 20, 18, 10)
    assert compressed_kernels_for(kernels, sizes).fits_cuda_graphs, kernels.warnings
    monkeypatch.setattr(compressed, "_remember", lambda *_: None)
    assert type(compressed_kernels_for(kernels, sizes)) is CompressedKernels
    assert "its pooling in decode is off the reference" in kernels.warnings[0]


def test_a_model_with_an_adapter_in_prefill_and_through_graphs(tmp_path):
    small = {"hc_sinkhorn_iters": 2, "n_routed_experts": 2, "num_experts_per_tok": 1, "index_topk": 3}
    base, tokens = save_family(tmp_path / "base", "deepseek v4", **small), TOKENS[:21]
    targets = {"target_modules": ["kv_proj"], "target_parameters": ["o_a_proj.weight"]}
    adapter = save_adapter(tmp_path / "a", base, **targets)
    decoder = load(base, CudaKernels(DEVICE, torch.float32))
    assert isinstance(decoder._graphs, CudaGraphRunner)
    [ours] = run_together(decoder, [load_adapter(adapter, decoder).lora], [tokens], cuts=(0, 17, 20, 21))
    torch.testing.assert_close(ours, expected(base, adapter, tokens), atol=5e-4, rtol=1e-4)
