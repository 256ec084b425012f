"""Whole quantised models with adapters, against transformers and PEFT on the dequantised weights."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from app.config import GeneratorConfig
from app.engine.loading import load_base_model
from app.errors import LoadError
from app.kernels.cpu import CpuKernels
from app.kernels.cpu.tiles import HAS_INT16
from app.kernels.interface import Span
from app.kernels.memory import weight_nbytes
from app.kernels.reference import ReferenceKernels
from app.lora.loading import load_adapter
from app.models import tensors as checkpoint_tensors
from app.models.interface import ModelInput
from app.quantization.formats import QuantizedTensor
from app.quantization.quantizers import quantizer_for
from tests.checkpoints import save_adapter, save_weights
from tests.models.parity import TOKENS, edit_json, expected, load, run_together
from tests.quantization import libraries

SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "head_dim": 16,
    "num_attention_heads": 8,
    "vocab_size": 320,
}


def save_nf4(folder, architecture="llama"):
    """Return a checkpoint with NF4 layers, of which one is left in floats, and one with the same weights."""
    floats = save_weights(
        folder / "floats", architecture, **SHAPE, initializer_range=0.1, pad_token_id=0, sliding_window=64
    )
    weights, saved = load_file(floats / "model.safetensors"), {}
    for name, weight in weights.items():
        if name.endswith("_proj.weight") and "0.self_attn.k_proj" not in name:
            layer, config, weights[name] = libraries.bitsandbytes_4bit(weight, quant_type="nf4")
            saved |= {name.removesuffix("weight") + key: each for key, each in layer.items()}
        else:
            saved[name] = weight
    save_file(weights, floats / "model.safetensors", {"format": "pt"})
    quantized = shutil.copytree(floats, folder / "quantized")
    save_file(saved, quantized / "model.safetensors")
    edit_json(quantized / "config.json", quantization_config=config)
    return quantized, floats


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_nf4(tmp_path_factory.mktemp("llama"))


def logits(decoder):
    return decoder.forward(ModelInput(TOKENS, [Span(0, 45, range(3))], list(range(45))))


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_checkpoint_stays_small_and_serves_a_mixed_batch(tmp_path, architecture):
    quantized, floats = save_nf4(tmp_path, architecture)
    adapters = [
        save_adapter(tmp_path / "lora", floats),
        save_adapter(tmp_path / "dora", floats, use_dora=True),
    ]
    true = torch.stack([expected(floats, adapter) for adapter in [None, *adapters]])

    for fast in (False, True):
        decoder = load(quantized, CpuKernels(2, fast))
        loras = [None, *(load_adapter(folder, decoder).lora for folder in adapters)]
        ours = run_together(decoder, loras, [TOKENS] * 3)
        assert (ours - true).norm() < (0.05 if fast else 1e-4) * true.norm()
        assert torch.equal(run_together(decoder, loras[1:2], [TOKENS])[0], ours[1])
    layers = decoder.modules.projections[-3:]
    assert weight_nbytes(layers) < 0.6 * sum(layer.num_parameters for layer in layers)


def test_the_torch_kernels_say_that_they_hold_floats(llama):
    decoder = load(llama[0], ReferenceKernels(torch.device("cpu"), torch.float32))
    np.testing.assert_allclose(logits(decoder), expected(llama[1], None), atol=5e-4)
    assert "held as floats" in decoder.kernels.warnings[0]


def test_a_second_load_maps_the_cache_and_mends_what_is_damaged(llama, cache, monkeypatch):
    first, reads, read_layer = logits(load(llama[0], CpuKernels(1))), [], checkpoint_tensors.read_layer
    monkeypatch.setattr(checkpoint_tensors, "read_layer", lambda *args: reads.append(1) or read_layer(*args))
    decoder = load(llama[0], CpuKernels(1))
    assert (reads, np.array_equal(logits(decoder), first)) == ([], True)
    assert isinstance(decoder.modules.projections[-1].weight.parts[0].data.base, np.memmap)

    del decoder
    for index, path in enumerate(sorted(cache.glob("*/*.npy"))):
        content = path.read_bytes()
        path.write_bytes([content[:-9] + bytes(8 * [255]) + content[-1:], content[:200], b""][index % 3])
    assert np.array_equal(logits(load(llama[0], CpuKernels(1))), first)
    assert len(reads) == 13


def test_a_cache_that_cannot_be_written_only_costs_time(llama, cache):
    cache.rmdir()
    cache.touch()
    np.testing.assert_allclose(logits(load(llama[0], CpuKernels(1))), expected(llama[1], None), atol=5e-4)


def test_a_layer_with_a_missing_tensor_is_named(llama, tmp_path):
    weights = load_file(path := shutil.copytree(llama[0], tmp_path / "copy") / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight.quant_map"]
    save_file(weights, path)
    with pytest.raises(LoadError, match=r"layers\.1\.mlp\.up_proj\.weight .* lacks 'weight\.quant_map'"):
        load(path.parent, CpuKernels(1))


@pytest.mark.slow
def test_int4_is_closer_than_plain_rounding_and_keeps_constant_groups():
    torch.manual_seed(0)
    weight = torch.randn(40, 512).bfloat16()
    weight[0], weight[1] = 0, 0.5
    ours: QuantizedTensor = quantizer_for("int4", "model.layers.0.mlp.up_proj", 512, 8)(weight)
    groups = weight[2:].float().view(-1, 32)
    low, step = (
        groups.amin(1, keepdim=True),
        (groups.amax(1, keepdim=True) - groups.amin(1, keepdim=True)) / 15,
    )
    plain = ((groups - low) / step).round() * step + low

    assert ours.format.bits == 4
    assert (ours.dequantize()[2:].reshape(-1, 32) - groups).norm() < 0.95 * (plain - groups).norm()
    torch.testing.assert_close(ours.dequantize()[:2], weight[:2].float(), atol=1e-3, rtol=0)


def test_each_setting_that_rounds_has_its_own_fingerprint_and_a_slow_path_says_so(llama):
    def start(**settings):
        return load_base_model(GeneratorConfig(source="unused", kv_cache_gb=0.01, **settings), llama[1], 1)

    rounding = [
        {"arithmetic": "exact"},
        {"arithmetic": "exact", "kv_cache_dtype": "float16"},
        {"kv_cache_dtype": "int8"},
        {"quantization": "int8"},
    ]
    models = [start(**settings) for settings in [{}, *rounding]]
    assert len({model.fingerprint for model in models}) == len(models)
    assert start(max_batch_tokens=8).fingerprint == models[0].fingerprint
    fast = 288 if HAS_INT16 else 256
    assert [model.runner.spec.kv_bytes_per_token for model in models] == [fast, 512, 256, 160, fast]

    assert "much slower torch" in start(dtype="bfloat16", arithmetic="exact").warnings[-1]
    assert start(dtype="bfloat16").runner.spec.runtime == "numba"
