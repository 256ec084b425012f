"""Our logits against those of transformers and PEFT, in float32."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from app.errors import LoadError
from app.kernels.cpu import CpuKernels
from app.kernels.interface import Span
from app.models.checkpoint import weight_files
from app.models.interface import ModelInput
from app.models.native import NativeDecoder
from app.sources import fetch
from tests.checkpoints import SMOLLM, save_adapter, save_decoder, save_weights
from tests.models.parity import TOKENS, assert_parity, edit_json, load


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("llama"), vocab_size=301)


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **values}}


LLAMA3 = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)


@pytest.mark.parametrize(
    ("architecture", "dtype", "overrides"),
    [
        ("llama", torch.float32, {"attention_bias": True, "mlp_bias": True, **rope("linear")}),
        ("llama", torch.bfloat16, {"tie_word_embeddings": True, **LLAMA3}),
        ("mistral", torch.float16, {"sliding_window": 9}),
        ("qwen2", torch.bfloat16, {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("qwen3", torch.float32, {"head_dim": 40, **rope("yarn", original_max_position_embeddings=512)}),
    ],
)
def test_each_architecture(tmp_path, kernels, architecture, dtype, overrides):
    base = save_decoder(tmp_path / "base", architecture, dtype, vocab_size=301, **overrides)
    decoder = assert_parity(base, [save_adapter(tmp_path / "adapter", base)], kernels)
    assert isinstance(decoder, NativeDecoder)


@pytest.mark.slow
def test_real_weights(tmp_path, kernels):
    base = fetch(SMOLLM)
    assert_parity(base, [save_adapter(tmp_path, base, r=16, lora_alpha=4)], kernels)


def test_adapters_of_every_supported_kind_in_one_batch(tmp_path, llama, kernels):
    kinds = [
        {"r": 1, "target_modules": ["v_proj"]},
        {"r": 70, "lora_alpha": 16, "use_rslora": True},
        {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
        {"target_modules": r".*0\.mlp\.(gate|down)_proj"},
        {"rank_pattern": {"q_proj": 3}, "alpha_pattern": {"o_proj": 20}, "exclude_modules": ["up_proj"]},
    ]
    adapters = [save_adapter(tmp_path / str(i), llama, seed=i, **kind) for i, kind in enumerate(kinds)]
    assert_parity(llama, adapters, kernels)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_int8_with_adapters_on_weights_that_need_no_rounding(tmp_path):
    base = save_decoder(tmp_path / "base", vocab_size=301, tie_word_embeddings=True)
    tensors = load_file(base / "model.safetensors")
    for matrix in (tensor for tensor in tensors.values() if tensor.ndim == 2):
        matrix.copy_((matrix * 256).round().clamp(-127, 127) / 256)
        matrix[:, ::64] = 127 / 256
    save_file(tensors, base / "model.safetensors")
    plain = save_adapter(tmp_path / "plain", base)
    whole = save_adapter(tmp_path / "whole", base, modules_to_save=["lm_head", "up_proj"])
    assert_parity(base, [plain, whole], CpuKernels(2), "int8")


def test_a_sharded_checkpoint(tmp_path, llama, kernels):
    AutoModelForCausalLM.from_pretrained(llama).save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(weight_files(tmp_path)) > 1
    assert_parity(tmp_path, [], kernels)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "its own code"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "quantised by 'aqlm'"),
        ({"num_hidden_layers": 1}, "unused"),
    ],
)
def test_a_model_that_would_not_be_exact_is_refused(tmp_path, llama, changes, cause):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(LoadError, match=cause):
        load(tmp_path, CpuKernels(1))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_loaded_weights_do_not_follow_their_file(tmp_path, kernels, architecture):
    save_weights(tmp_path, architecture, vocab_size=301)
    decoder, path = load(tmp_path, kernels), tmp_path / "model.safetensors"
    before = decoder.forward(ModelInput(TOKENS, [Span(0, 45, range(3))], [44]))
    save_file({name: tensor * 2 for name, tensor in load_file(path).items()}, tmp_path / "other")
    with path.open("r+b") as file:
        file.write((tmp_path / "other").read_bytes())
    assert (decoder.forward(ModelInput(TOKENS, [Span(0, 45, range(3))], [44])) == before).all()
