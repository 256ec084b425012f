"""Whole decoders on the Triton kernels, against transformers and PEFT."""

import pytest
import torch

from app.models.interface import ModelInput

from tests.kernels.triton_device import DEVICE  # isort: skip (it skips the module where there is no Triton)

from app.kernels.cuda import CudaKernels, attention
from app.kernels.cuda.graphs import CudaGraphRunner
from app.kernels.interface import NO_BLOCK, Span
from tests.checkpoints import save_adapter, save_weights
from tests.models.families import save_family
from tests.models.parity import TOKENS, assert_parity, expected, load, run_together

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("architecture", "overrides", "adapter"),
    [
        ("qwen3", {"head_dim": 40}, {"r": 20, "target_modules": ["k_proj", "v_proj", "down_proj"]}),
        ("qwen2", {}, {"use_dora": True, "modules_to_save": ["input_layernorm"]}),
        ("gemma2", {"sliding_window": 9}, {"target_modules": ["q_proj", "up_proj"]}),
    ],
    ids=["through graphs", "with corrections", "transformers"],
)
def test_logits(tmp_path, monkeypatch, architecture, overrides, adapter):
    monkeypatch.setattr(attention, "TARGET_PROGRAMS", 4)  # the interpreter takes milliseconds for each
    base = save_weights(tmp_path / "base", architecture, vocab_size=301, **overrides)
    assert_parity(
        base, [save_adapter(tmp_path / "lora", base, **adapter)], CudaKernels(DEVICE, torch.float32)
    )


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("family", ["gpt-oss", "qwen3-next", "deepseek"])
def test_experts_sinks_recurrence_and_latent_attention(tmp_path, monkeypatch, family):
    monkeypatch.setattr(attention, "TARGET_PROGRAMS", 4)
    base = save_family(tmp_path / "base", family)
    targets = {"target_modules": ["o_proj", "kv_b_proj"], "target_parameters": ["experts.gate_up_proj"]}
    assert_parity(
        base, [save_adapter(tmp_path / "lora", base, **targets)], CudaKernels(DEVICE, torch.float32)
    )


@pytest.mark.parametrize(
    "family", ["granite with mamba", "lfm2 with experts", "gemma4", "gemma4 with experts", "ministral3"]
)
def test_other_families_decode_through_graphs(tmp_path, monkeypatch, family):
    monkeypatch.setattr(attention, "TARGET_PROGRAMS", 4)
    base = save_family(tmp_path, family)
    decoder = load(base, CudaKernels(DEVICE, torch.float32))
    assert isinstance(decoder._graphs, CudaGraphRunner)
    [logits] = run_together(decoder, [None], [TOKENS[:21]], cuts=(0, 19, 20, 21))
    torch.testing.assert_close(logits, expected(base, None, TOKENS[:21]), atol=5e-4, rtol=1e-4)


def test_a_graph_reads_the_sliding_windows_own_blocks(tmp_path):
    base = save_family(tmp_path, "gemma3")
    decoder = load(base, CudaKernels(DEVICE, torch.float32))
    decoder.forward(ModelInput(TOKENS[:44], [Span(0, 44, [0, 1, 2], None, [5, 4, 3])], []))
    logits = decoder.forward(
        ModelInput(TOKENS[44:], [Span(44, 1, [0, 1, 2], None, [NO_BLOCK, NO_BLOCK, 3])], [0])
    )
    torch.testing.assert_close(torch.from_numpy(logits), expected(base, None)[44:], atol=5e-4, rtol=1e-4)
