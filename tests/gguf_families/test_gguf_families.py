"""GGUF files that llama.cpp's converter made, against transformers' logits for their sources."""

import pytest
import torch
from safetensors.torch import load_file

from app.kernels.cpu import CpuKernels
from app.models.native import NativeDecoder
from app.sources import fetch
from tests.gguf_families.record import FOLDER, MODELS, ROWS, file_name
from tests.models.parity import TOKENS, load, run_together


@pytest.mark.parametrize("family", MODELS)
def test_each_family(tmp_path, monkeypatch, family):
    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path))
    decoder = load(fetch(str(FOLDER / f"{file_name(family)}.gguf")), CpuKernels(2))
    assert isinstance(decoder, NativeDecoder)
    [ours] = run_together(decoder, [None], [TOKENS])
    torch.testing.assert_close(
        ours[ROWS], load_file(FOLDER / "logits.safetensors")[family], atol=5e-4, rtol=1e-4
    )
