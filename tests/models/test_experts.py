"""Experts: the ways in which they and their adapters are saved, quantised formats, and the expert cache."""

import errno
import json
import os
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from app.errors import LoadError, ModelFault
from app.kernels.cpu import CpuKernels
from app.kernels.interface import LoRALayerWeights, Span
from app.kernels.reference import ReferenceKernels
from app.lora.loading import load_adapter
from app.models.interface import ModelInput
from app.quantization.formats import QuantizedTensor, StoredMatrix
from app.quantization.quantizers import INT8, round_to_nearest
from tests.checkpoints import save_adapter
from tests.kernels.formats import FORMATS
from tests.models.families import save_family
from tests.models.parity import TOKENS, edit_json, expected, load, run_together

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")
WEIGHTS, ADAPTER = "model.safetensors", "adapter_model.safetensors"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def logits(decoder, adapter=None):
    return run_together(decoder, [None, adapter and load_adapter(adapter, decoder).lora], [TOKENS] * 2)[1]


def assert_close(ours, exact):
    torch.testing.assert_close(ours, exact, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("mixtral", ["q_proj", "w1", "w2", "w3", "gate"]),
        ("qwen3 with experts", ["gate_proj", "up_proj", "down_proj", "gate"]),
        ("qwen3 with experts", ["up_proj"]),
        ("granite with experts", ["q_proj", "layer"]),
    ],
)
def test_an_adapter_with_a_module_for_each_expert_equals_its_merged_weights(
    tmp_path, kernels, family, targets
):
    """transformers saves checkpoints under the names that its version 4 had for the modules."""
    base = save_family(tmp_path / "base", family)
    weights, tensors = load_file(base / WEIGHTS), {}
    for name, weight in weights.items():
        if (module := name.removesuffix(".weight")).rpartition(".")[2] in targets:
            rank = 2 if ".experts.1." in name else 4
            a, b = torch.randn(rank, weight.shape[1]) / 10, torch.randn(len(weight), rank) / 10
            tensors |= {
                f"base_model.model.{module}.lora_{x}.weight": each
                for x, each in zip("AB", (a, b), strict=True)
            }
            weight += 6 / rank * b @ a
    save_file(weights, shutil.copytree(base, tmp_path / "merged") / WEIGHTS)
    config = {
        "peft_type": "LORA",
        "r": 4,
        "lora_alpha": 6,
        "target_modules": targets,
        "rank_pattern": {r"experts\.1\..*": 2},
    }
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / ADAPTER)
    assert_close(logits(load(base, kernels), tmp_path), expected(tmp_path / "merged", None))

    del tensors[min(name for name in tensors if "lora_B" in name)]
    save_file(tensors, tmp_path / ADAPTER)
    with pytest.raises(LoadError, match="lacks the tensor"):
        load_adapter(tmp_path, load(base, kernels))


@pytest.mark.parametrize(
    ("family", "version"), [("mixtral", "0.18.1"), ("mixtral", "0.19.0"), ("gpt-oss", "0.19.0")]
)
def test_an_older_pefts_stack_whose_a_spans_the_outputs(tmp_path, family, version):
    base = save_family(tmp_path / "base", family)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    adapter = save_adapter(tmp_path / "a", base, target_modules=[], target_parameters=stacks, r=2)
    exact, tensors = expected(base, adapter), load_file(adapter / ADAPTER)
    for name in [name for name in tensors if "lora_A" in name]:
        a, b = (
            tensors[name].unflatten(0, (6, 2)),
            tensors[other := name.replace("lora_A", "lora_B")].unflatten(1, (2, 6)),
        )
        tensors[name], tensors[other] = b.permute(2, 1, 0).flatten(0, 1), a.permute(2, 1, 0).flatten(1)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, adapter / ADAPTER)
    edit_json(adapter / "adapter_config.json", peft_version=version)
    assert_close(logits(load(base, CpuKernels(1)), adapter), exact)


@pytest.mark.parametrize("family", ["qwen3.5 with experts", "gpt-oss"])
def test_an_adapter_from_tinker_equals_its_merged_weights(tmp_path, kernels, family):
    base, tensors = save_family(tmp_path / "base", family), {}
    model = AutoModelForCausalLM.from_pretrained(base).requires_grad_(False)

    def train(module, weight, stacks=((), ())):
        a, b = torch.randn(*stacks[0], 4, weight.shape[-1]), torch.randn(*stacks[1], weight.shape[-2], 4)
        tensors.update(
            {f"base_model.model.{module}.lora_{x}.weight": y / 10 for x, y in zip("AB", (a, b), strict=True)}
        )
        weight += 6 / 4 * b @ a / 100

    for name, weight in model.named_parameters():
        parent, is_oss = name.removesuffix(".weight").rpartition(".")[0], family == "gpt-oss"
        if name.endswith("experts.gate_up_proj"):
            gate, up = (weight.mT[:, ::2], weight.mT[:, 1::2]) if is_oss else weight.chunk(2, dim=1)
            train(f"{parent}.w1", gate, ([1], [len(weight)]))
            train(f"{parent}.w3", up, ([1], [len(weight)]))
        elif name.endswith("experts.down_proj"):
            train(f"{parent}.w2", weight.mT if is_oss else weight, ([len(weight)], [1]))
        elif name.endswith("in_proj_qkv.weight"):
            for part, rows in zip("qkv", weight.split([20, 20, 56]), strict=True):
                train(f"{parent}.in_proj_{part}", rows)
        elif name.endswith("o_proj.weight"):
            train(f"{parent.replace('self_attn', 'attn') if is_oss else parent}.o_proj", weight)
    model.save_pretrained(tmp_path / "merged")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / ADAPTER)
    assert_close(logits(load(base, kernels), tmp_path), expected(tmp_path / "merged", None))


def test_int8_rounds_the_experts_and_never_the_router(tmp_path):
    base = save_family(tmp_path / "base", "mixtral")
    tensors = load_file(base / WEIGHTS)
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and ".gate." not in name:
            tensor.copy_(round_to_nearest(tensor, INT8).dequantize())
    save_file(tensors, shutil.copytree(base, tmp_path / "rounded") / WEIGHTS)
    for _ in ("packed", "from the cache"):
        assert_close(logits(load(base, CpuKernels(2), "int8")), expected(tmp_path / "rounded", None))


def test_gpt_oss_in_mxfp4_equals_transformers_dequantisation(tmp_path, kernels):
    base = save_family(tmp_path / "base", "gpt-oss", hidden_size=96, intermediate_size=32)
    floats, packed = load_file(base / WEIGHTS), {}
    for name in [name for name in floats if name.endswith("_proj")]:
        count, inputs, outputs = floats[name].shape
        packed[f"{name}_blocks"] = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        packed[f"{name}_scales"] = torch.randint(121, 124, (count, outputs, inputs // 32), dtype=torch.uint8)
        floats[name] = convert_moe_packed_tensors(packed[f"{name}_blocks"], packed[f"{name}_scales"]).float()
    quantized = shutil.copytree(base, tmp_path / "quantized")
    save_file(floats, base / WEIGHTS)
    save_file(
        {name: each for name, each in floats.items() if not name.endswith("_proj")} | packed,
        quantized / WEIGHTS,
    )
    edit_json(quantized / "config.json", quantization_config={"quant_method": "mxfp4"})
    adapter = save_adapter(
        tmp_path / "a", base, target_modules=["q_proj"], target_parameters=["experts.gate_up_proj"]
    )
    assert_close(logits(load(quantized, kernels), adapter), expected(base, adapter))


@pytest.mark.parametrize("name", FORMATS)
def test_the_grouped_product_in_each_format_with_an_adapter(name):
    """Each expert has a part in the format, with its inputs in an order of its own, and a part in floats."""
    tall, torch_kernels = (
        QuantizedTensor.random(FORMATS[name], 4 * 21, 256),
        ReferenceKernels(torch.device("cpu"), torch.float32),
    )
    torch.manual_seed(0)
    experts = [
        [replace(tall[21 * i : 21 * i + 21], order=torch.randperm(256)), torch.randn(5, 256)]
        for i in range(4)
    ]
    stored = [[StoredMatrix(lambda matrix=matrix: matrix) for matrix in expert] for expert in experts]
    bias, x, ids = torch.randn(4, 26), torch.randn(120, 256), torch.randint(3, (120, 2))
    pair = LoRALayerWeights(torch.randn(4, 3, 256), torch.randn(4, 21, 3), 0.1, 5)
    outputs = []
    for k in (CpuKernels(2), torch_kernels):
        spans = [Span(0, 20, range(9)), Span(0, 100, range(9), k.pack_lora({1: [pair]}, 2))]
        y = k.grouped_linear(
            k.from_torch(x), k.load_experts(stored, bias, 1), k.from_torch(ids), k.build_metadata(spans)
        )
        outputs.append(k.to_torch(y))
    assert (outputs[0] - outputs[1]).norm() < 1e-5 * outputs[1].norm()


@pytest.fixture
def sparse(tmp_path):
    return save_family(
        tmp_path / "base", "qwen3 with experts", mlp_only_layers=[], num_experts=16, num_hidden_layers=3
    )


def streaming(base, nbytes, quantization=None):
    return load(base, CpuKernels(2, expert_cache_bytes=nbytes), quantization, streams_experts=True)


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("nbytes", [80_000, 400_000, 10**7], ids=["a few", "a quarter", "all"])
def test_the_expert_cache_changes_no_number_and_keeps_to_its_budget(tmp_path, sparse, nbytes, quantization):
    adapter, decoder = save_adapter(tmp_path / "a", sparse), streaming(sparse, nbytes, quantization)
    assert torch.equal(logits(decoder, adapter), logits(load(sparse, CpuKernels(2), quantization), adapter))
    stats = decoder.kernels.stats()
    assert 0 < stats["expert_bytes"] <= nbytes
    assert stats["expert_hits"] > 0 or nbytes < 100_000
    assert (stats["expert_misses"] == 0) == (nbytes == 10**7)


def test_the_most_used_experts_are_preloaded_at_the_next_start(sparse):
    misses = []
    for _ in range(2):
        decoder = streaming(sparse, 400_000)
        for _ in range(3):
            decoder.forward(ModelInput([7], [Span(0, 1, [0])], [0]))
        misses.append(decoder.kernels.stats()["expert_misses"])
        decoder.kernels.close()
    assert misses[0] > misses[1] == 0


def test_a_damaged_expert_is_never_used_and_is_packed_again(sparse, cache):
    before = logits(streaming(sparse, 80_000))
    with (path := min(cache.glob("weights/*/*.experts"))).open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    with pytest.raises(ModelFault, match="is damaged"):
        logits(streaming(sparse, 80_000))
    assert torch.equal(logits(streaming(sparse, 80_000)), before)


def test_a_budget_that_holds_no_expert_is_refused(sparse):
    with pytest.raises(LoadError, match="`expert_cache_gb` must be at least"):
        logits(streaming(sparse, 1000))


def test_a_read_that_fails_once_is_tried_again(sparse, monkeypatch):
    decoder = streaming(sparse, 400_000)
    before = logits(decoder)
    with monkeypatch.context() as patch, pytest.raises(ModelFault, match="Input/output error"):
        patch.setattr(os, "preadv", Mock(side_effect=OSError(errno.EIO, os.strerror(errno.EIO))))
        logits(decoder)
    assert torch.equal(logits(decoder), before)


def test_a_stack_in_fp8_with_scales_for_static_activations(tmp_path, kernels):
    base = save_family(tmp_path / "base", "granite with experts", hidden_size=96, intermediate_size=32)
    floats, packed = load_file(base / WEIGHTS), {}
    for name in [name for name in floats if name.endswith(("put_linear.weight", "q_proj.weight"))]:
        packed[f"{name}_scale"] = scales = floats[name].abs().amax(dim=-1, keepdim=True) / 448
        packed[name] = (floats[name] / scales).to(torch.float8_e4m3fn)
        packed[name.replace("weight", "activation_scale")] = torch.tensor(1.0)
        floats[name] = packed[name].float() * scales
    quantized = shutil.copytree(base, tmp_path / "quantized")
    save_file(floats, base / WEIGHTS)
    save_file(floats | packed, quantized / WEIGHTS)
    edit_json(quantized / "config.json", quantization_config={"quant_method": "fp8"})
    assert_close(logits(load(quantized, kernels)), expected(base, None))
