"""The CPU's kernels for compressed attention against their definition in torch, at the real head sizes."""

import pytest
import torch

from app.kernels import compressed
from app.kernels.compressed import CompressedKernels, EntryCache
from app.kernels.compressed_layout import CompressedLayout
from app.kernels.cpu import CpuKernels
from app.kernels.cpu.compressed import CpuCompressedKernels
from app.kernels.interface import NO_STATE, Span


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_they_choose_and_read_the_same_entries_and_nothing_stale(monkeypatch, dtype):
    monkeypatch.setattr(compressed, "MAX_SCRATCH", 2**18)
    torch.manual_seed(0)
    spans = [
        Span(1500, 3, range(94, 0, -1), None, (), [1, 1, 2, 2]),
        Span(0, 6, [95], None, (), [NO_STATE, *[0] * 6]),
    ]
    layout = CompressedLayout(spans, 16, torch.device("cpu"))
    keys, entries, ring = torch.randn(384, 128), torch.randn(384, 512), torch.randn(3, 128, 512)
    for unwritten in (keys[:4], keys[381:], entries[:4], entries[381:], ring[0], ring[2]):
        unwritten.fill_(torch.nan)
    index_q, weights, sinks = torch.randn(9, 64, 128), torch.randn(9, 64), torch.randn(64)
    q, kv = torch.randn(9, 64, 512), torch.randn(9, 512)

    outputs = []
    for kernels in (CompressedKernels(), CpuCompressedKernels(CpuKernels(2))):
        chosen = kernels.select(index_q, weights, EntryCache(keys.to(dtype), 4, 384), 100, layout)
        assert chosen.counts.tolist() == [100, 100, 100, 0, 0, 0, 1, 1, 1]
        outputs.append(
            kernels.attention(
                q, kv, ring.clone(), EntryCache(entries.to(dtype), 4, 384), chosen, sinks, layout
            )
        )
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=1e-4)
