"""Our logits against those of transformers and PEFT, in float32."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from app.errors import LoadError
from app.generation.adapters import load_adapter
from app.generation.checkpoint import Tensors, read_config, weight_files
from app.generation.decoder import Decoder, check_supported
from app.kernels.cpu import CpuKernels
from app.kernels.interface import Span
from app.kernels.reference import ReferenceKernels
from app.sources import fetch
from tests.checkpoints import SMOLLM, save_adapter, save_decoder

TOKENS = torch.randint(300, (45,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(params=["numba", "torch"])
def kernels(request):
    return CpuKernels(2) if request.param == "numba" else ReferenceKernels(torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("llama"), vocab_size=301)


def load(folder, kernels):
    config = read_config(folder)
    check_supported(config)
    return Decoder(config, Tensors(weight_files(folder)), kernels, positions=64, blocks=32)


def expected(base, adapter):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0]


def assert_parity(base, adapters, kernels):
    """The base and all adapters in one batch: two prefill chunks, then a decode step."""
    decoder = load(base, kernels)
    loras = [None, *(load_adapter(folder, decoder).lora for folder in adapters)]
    pieces = []
    for start, end in [(0, 20), (20, 44), (44, 45)]:
        spans = [Span(start, end - start, range(3 * i, 3 * i + 3), lora) for i, lora in enumerate(loras)]
        tokens = TOKENS[start:end] * len(loras)
        logits = decoder.forward(tokens, spans, list(range(len(tokens))))
        pieces.append(torch.from_numpy(logits).unflatten(0, (len(loras), -1)))
    ours = torch.cat(pieces, dim=1)
    for logits, adapter in zip(ours, [None, *adapters], strict=True):
        torch.testing.assert_close(logits, expected(base, adapter), atol=5e-4, rtol=1e-4)
    assert all((logits - ours[0]).abs().max() > 0.1 for logits in ours[1:])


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
    assert_parity(base, [save_adapter(tmp_path / "adapter", base)], kernels)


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


def test_int8_with_an_adapter_on_weights_that_need_no_rounding(tmp_path):
    base = save_decoder(tmp_path / "base", vocab_size=301, tie_word_embeddings=True)
    tensors = load_file(base / "model.safetensors")
    for matrix in (tensor for tensor in tensors.values() if tensor.ndim == 2):
        matrix.copy_((matrix * 256).round().clamp(-127, 127) / 256)
        matrix[:, ::64] = 127 / 256
    save_file(tensors, base / "model.safetensors")
    assert_parity(base, [save_adapter(tmp_path / "adapter", base)], CpuKernels(2, int8=True))


def test_a_sharded_checkpoint(tmp_path, llama, kernels):
    AutoModelForCausalLM.from_pretrained(llama).save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(weight_files(tmp_path)) > 1
    assert_parity(tmp_path, [], kernels)


def edit_json(path: Path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"invented_next_year": True}, "invented_next_year"),
        ({"target_modules": ["q_proj", "lm_head"]}, "output head"),
        ({"target_modules": ["c_attn"]}, "targets no layer"),
        ({"target_modules": ["q_proj"]}, "unused.*v_proj"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "lacks the tensor.*k_proj"),
        ({"r": 4}, r"shape \[8, 72\], not \[4, 72\]"),
    ],
)
def test_an_adapter_that_would_not_be_exact_is_refused(tmp_path, llama, changes, cause):
    save_adapter(tmp_path, llama, target_modules=["q_proj", "v_proj"])
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(LoadError, match=cause):
        load_adapter(tmp_path, load(llama, CpuKernels(1)))


def test_a_half_copied_adapter_is_refused(tmp_path, llama):
    weights = save_adapter(tmp_path, llama) / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(LoadError, match="Cannot read"):
        load_adapter(tmp_path, load(llama, CpuKernels(1)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (rope("dynamic"), "dynamic"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"model_type": "gpt_neox"}, "gpt_neox"),
        ({"num_hidden_layers": 1}, "unused"),
    ],
)
def test_a_model_that_would_not_be_exact_is_refused(tmp_path, llama, changes, cause):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(LoadError, match=cause):
        load(tmp_path, CpuKernels(1))


def test_loaded_weights_do_not_follow_their_file(tmp_path, llama, kernels):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    decoder, path = load(tmp_path, kernels), tmp_path / "model.safetensors"
    before = decoder.forward(TOKENS, [Span(0, 45, range(3))], [44])
    save_file({name: tensor * 2 for name, tensor in load_file(path).items()}, tmp_path / "other")
    with path.open("r+b") as file:
        file.write((tmp_path / "other").read_bytes())
    assert (decoder.forward(TOKENS, [Span(0, 45, range(3))], [44]) == before).all()
