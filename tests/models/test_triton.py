"""Whole decoders on the Triton kernels, against transformers and PEFT."""

import pytest
import torch

from tests.kernels.triton_device import DEVICE  # isort: skip (it skips the module where there is no Triton)

from app.kernels.cuda import CudaKernels, attention
from tests.checkpoints import save_adapter, save_weights
from tests.models.parity import assert_parity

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
