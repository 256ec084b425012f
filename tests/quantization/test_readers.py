"""Each quantised format, against its own library's dequantisation."""

from functools import partial

import gguf
import numpy as np
import pytest
import torch

from app.quantization.checkpoints import read_layer
from app.quantization.formats import dense
from app.quantization.gguf_blocks import DECODERS, read_blocks
from tests.quantization import libraries

PRESETS = [
    "W4A16",
    "W4A16_ASYM",
    "W3A16",
    "W8A8",
    "FP8",
    "FP8_DYNAMIC",
    "FP8_BLOCK",
    "MXFP4A16",
    "MXFP8A16",
    "NVFP4A16",
]
LAYERS = {
    "nf4": partial(libraries.bitsandbytes_4bit, quant_type="nf4"),
    "nf4 with quantised scales": partial(
        libraries.bitsandbytes_4bit, quant_type="nf4", compress_statistics=True
    ),
    "fp4 in groups that span rows": partial(libraries.bitsandbytes_4bit, quant_type="fp4", blocksize=256),
    "llm.int8": libraries.bitsandbytes_int8,
    "fp8": libraries.transformers_fp8,
    **{preset: partial(libraries.compressed_tensors, preset=preset) for preset in PRESETS},
    **{f"gptq {bits}": partial(libraries.gptqmodel, bits=bits) for bits in (2, 3, 4, 8)},
    "gptq v2, reordered": partial(libraries.gptqmodel, bits=4, reorder=True, version=2),
    "awq": libraries.autoawq,
}


@pytest.fixture
def weight():
    torch.manual_seed(0)
    weight = torch.randn(256, 384) * torch.logspace(-1, 0, 256)[:, None]
    weight[3] = weight[3].abs()  # its zero points are 0
    return weight


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow
def test_a_layer_has_the_weights_that_its_library_gives_it(weight, name):
    tensors, config, theirs = LAYERS[name](weight)
    ours = read_layer(dict(tensors), config, (256, 384)).dequantize()
    # A library rounds its result to 16 bits, and sometimes its scales too.
    torch.testing.assert_close(ours, theirs.float(), rtol=max(1e-5, torch.finfo(theirs.dtype).eps), atol=1e-6)
    assert (ours - weight).norm() < 0.5 * weight.norm()


def words(codes):
    """Pack each row's 4-bit codes into int32s, the first in the lowest bits."""
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).contiguous().view(torch.int32)


def test_gptqs_and_awqs_layouts_without_their_libraries(weight):
    rounded, scales, zeros = libraries.round_asymmetrically(weight, 4)
    groups, zeros = torch.arange(384) // 64, zeros.int()
    codes, mixed = (rounded / scales[:, groups]).round().int() + zeros[:, groups], torch.randperm(384)
    gptq = {
        "qweight": words(codes[:, mixed]).T,
        "qzeros": words(zeros.T) - 0x11111111,
        "g_idx": groups[mixed],
    }
    read = read_layer(gptq | {"scales": scales.T}, {"quant_method": "gptq"}, (256, 384))
    assert torch.equal(read.dequantize(), rounded[:, mixed])

    even_then_odd = torch.arange(256).view(-1, 4, 2).mT.flatten()
    awq = {
        "qweight": words(codes[even_then_odd].T),
        "qzeros": words(zeros[even_then_odd].T),
        "scales": scales.T,
    }
    assert torch.equal(read_layer(awq, {"quant_method": "awq"}, (256, 384)).dequantize(), rounded)


@pytest.mark.parametrize(
    ("change", "shape", "cause"),
    [
        ({"weight_extra": torch.ones(1)}, (256, 384), "'weight_extra' would go unused"),
        ({"weight": torch.ones(256, 384).to(torch.float8_e5m2)}, (256, 384), "not float8_e4m3fn"),
        ({"weight_scale_inv": torch.ones(8, 5)}, (256, 384), "5 groups of 128 inputs"),
        ({}, (256, 256), r"its shape is \[256, 384\]"),
    ],
)
def test_a_layer_that_does_not_add_up_is_refused(weight, change, shape, cause):
    tensors, config, _ = libraries.transformers_fp8(weight)
    with pytest.raises(ValueError, match=cause):
        read_layer(tensors | change, config, shape)


@pytest.mark.parametrize("name", [*DECODERS, "TQ2_0"])
def test_any_bytes_of_a_gguf_type_mean_what_they_do_to_gguf(name):
    ggml_type = gguf.GGMLQuantizationType[name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    data = np.random.default_rng(0).integers(256, size=(50, 512 // block_size * block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        theirs = torch.from_numpy(gguf.dequantize(data, ggml_type))
        ours = dense(read_blocks(data.flatten(), name, 50))
    # Some random scales are not finite. MXFP4 has its scale in a first byte, where 255 is NaN.
    finite = (theirs.abs() < 6e4) & (torch.from_numpy(data[:, ::block_bytes]) != 255).repeat_interleave(
        block_size, 1
    )
    assert finite.float().mean() > 0.4
    assert torch.equal(ours[finite], theirs[finite].to(ours.dtype))
