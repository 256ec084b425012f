from functools import partial

import numpy as np
import pytest
import torch

from app.engine.kv_cache.copiers import BlockCopier
from app.kernels.cpu import CpuKernels
from app.kernels.cpu.tiles import HAS_INT16
from app.kernels.interface import Span
from app.kernels.reference import ReferenceKernels
from app.models.interface import ModelInput
from app.models.registry import load_decoder
from tests.checkpoints import save_weights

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
