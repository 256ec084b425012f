from functools import partial

import numpy as np
import pytest
import torch

from app.engine.kv_cache.copiers import BlockCopier
from app.engine.model_runner import DecoderSpec
from app.kernels.cpu import CpuKernels
from app.kernels.cpu.tiles import HAS_INT16
from app.kernels.interface import Span
from app.kernels.reference import ReferenceKernels
from app.models.interface import ModelInput
from app.models.registry import load_decoder
from tests.checkpoints import save_weights
from tests.models.families import save_family

CPU = torch.device("cpu")
KERNELS = [
    lambda: CpuKernels(1),
    lambda: CpuKernels(1, kv_dtype=torch.float16),
    *(partial(CpuKernels, 1, kv_dtype=dtype) for dtype in [torch.int8] + [torch.int16] * HAS_INT16),
    lambda: ReferenceKernels(CPU, torch.float32, torch.int8),
    lambda: ReferenceKernels(CPU, torch.float32),
    lambda: ReferenceKernels(CPU, torch.bfloat16),
    lambda: ReferenceKernels(CPU, torch.float16),
]


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
def test_a_copied_block_has_all_its_kv_no_stale_memory_and_a_distinct_layout(tmp_path, architecture):
    folder, layouts = save_weights(tmp_path, architecture, vocab_size=100), set()
    for kernels in (make() for make in KERNELS):
        decoder, size = load_decoder(folder, kernels), kernels.block_size
        decoder.allocate_kv_cache(2 * size, num_blocks=4)
        for cache in decoder.kv_caches:
            for view in kernels.kv_block_views(cache):
                view.view(torch.uint8).fill_(255)  # NaN, which stands for whatever the memory held before
        copier = BlockCopier(decoder)
        layouts.add(copier.layout)

        decoder.forward(ModelInput(range(size), [Span(0, size, [0])], [0]))
        payload = copier.copy_out(0, 0)
        assert len(payload) == copier.nbytes
        assert not torch.from_numpy(payload).view(kernels.kv_dtype).isnan().any()
        copier.copy_in(2, 2, payload)
        computed, restored = (
            decoder.forward(ModelInput([7], [Span(size, 1, blocks)], [0])) for blocks in ([0, 1], [2, 3])
        )
        assert np.array_equal(computed, restored)
    assert len(layouts) == len(KERNELS)


@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.int8])
def test_latents_are_cached_once_and_never_read_from_the_files_of_a_cache_that_has_them_twice(
    tmp_path, kv_dtype
):
    folder, logits, copiers = save_family(tmp_path, "deepseek"), [], []
    for shares_kv in (True, False):
        kernels = ReferenceKernels(CPU, torch.float32, kv_dtype)
        kernels.shares_kv = shares_kv
        decoder = load_decoder(folder, kernels)
        decoder.allocate_kv_cache(16, num_blocks=1)
        logits.append(decoder.forward(ModelInput(range(16), [Span(0, 16, [0])], [15])))
        copiers.append(BlockCopier(decoder))
        assert copiers[-1].nbytes == 16 * DecoderSpec.from_decoder(decoder).kv_bytes_per_token
    once, twice = copiers
    assert 2 * once.nbytes == twice.nbytes and once.layout != twice.layout
    np.testing.assert_allclose(*logits, atol=0.3 if kv_dtype == torch.int8 else 1e-5)
