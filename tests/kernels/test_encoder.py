"""The CPU's kernels for encoders, against their definition in torch."""

import numpy as np
import pytest
import torch

from app.kernels.cpu.encoder import CpuEncoderKernels
from app.kernels.encoder import EncoderAttentionSpec, TorchEncoderKernels
from app.kernels.interface import AttentionSpec, Span
from app.models.rope import Rope

REFERENCE = TorchEncoderKernels(torch.device("cpu"), torch.float32)
LENGTHS = [1, 7, 49, 49, 600, 16]


@pytest.fixture(scope="module")
def cpu():
    return CpuEncoderKernels(threads=2)


def attend(kernels, qkv, lengths, layer, norms):
    metadata = kernels.build_metadata([Span(0, length, ()) for length in lengths])
    norms = None if norms is None else kernels.pack_vector(norms)
    inputs = kernels.from_torch(qkv.clone())
    return kernels.to_numpy(kernels.attention(inputs, kernels.prepare_attention(layer), metadata, norms))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("window", "extras"), [(None, False), (5, True), (300, False), (None, True)])
def test_attention_stays_within_each_sequence(cpu, is_causal, window, extras):
    torch.manual_seed(0)
    cos_sin = Rope((1.0, 0.1, 0.01), 1.0).cos_sin(600) if extras else None
    spec = AttentionSpec(4, 2, 20, cos_sin, window, eps=1e-6)
    layer = EncoderAttentionSpec(spec, is_causal, torch.randn(4, 1199) if extras else None)
    qkv, norms = 2 * torch.randn(sum(LENGTHS), 160), torch.randn(2, 20) if extras else None
    batched = attend(cpu, qkv, LENGTHS, layer, norms)
    np.testing.assert_allclose(batched, attend(REFERENCE, qkv, LENGTHS, layer, norms), atol=3e-5)
    np.testing.assert_array_equal(attend(cpu.single_threaded(), qkv[8:57], [49], layer, norms), batched[8:57])


def test_layer_norm_and_gelu(cpu):
    torch.manual_seed(0)
    x, weight, bias = 4 * torch.randn(19, 74) + 1, torch.randn(74), torch.randn(74)
    x[3, :3] = torch.tensor([torch.nan, 1e4, -1e4])
    normed = cpu.layer_norm(x.numpy(), weight.numpy(), bias.numpy(), 1e-5)
    np.testing.assert_allclose(normed, REFERENCE.layer_norm(x, weight, bias, 1e-5), atol=1e-5)
    for gated in (False, True):
        expected = REFERENCE.gelu(x.double(), gated)
        np.testing.assert_allclose(cpu.gelu(x.numpy().copy(), gated), expected, atol=1e-5, rtol=1e-6)
