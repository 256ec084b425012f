"""Adapters as other trainers, converters and versions save them give the logits that PEFT gives."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from app import sources
from app.errors import LoadError
from app.kernels.cpu import CpuKernels
from app.kernels.interface import Span
from app.lora.loading import load_adapter
from app.models.checkpoint import read_config
from app.models.interface import ModelInput
from app.sources.adapter_files import adapter_digest
from tests.checkpoints import save_adapter, save_weights
from tests.models.parity import TOKENS, edit_json, expected, load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_weights(tmp_path_factory.mktemp("base"), vocab_size=301)


def logits(base, folder):
    decoder = load(base, CpuKernels(1))
    adapter = load_adapter(folder, decoder)
    span = Span(0, len(TOKENS), range(-(-len(TOKENS) // decoder.kernels.block_size)), adapter.lora)
    return decoder.forward(ModelInput(TOKENS, [span], list(range(len(TOKENS))))), adapter.warnings


def assert_same(base, folder, wanted):
    ours, warnings = logits(base, folder)
    np.testing.assert_allclose(ours, wanted, atol=2e-3)
    return warnings


def rename(folder, change):
    save_file({change(key): tensor for key, tensor in load_file(folder / WEIGHTS).items()}, folder / WEIGHTS)


@pytest.mark.parametrize(
    ("changes", "warns"),
    [
        ({"runtime_config": {"ephemeral_gpu_offload": False}, "loftq_config": {"loftq_bits": 4}}, False),
        ({"target_modules": "all-linear"}, False),
        ({"init_lora_weights": "mica", "use_qalora": True}, False),
        ({"unsloth_training_method": "qlora"}, True),
        ({"invented_next_year": False, "peft_version": "9.0.0"}, False),
    ],
)
def test_a_config_with_bookkeeping(tmp_path, base, changes, warns):
    wanted = expected(base, save_adapter(tmp_path, base))
    edit_json(tmp_path / CONFIG, **changes)
    assert bool(assert_same(base, tmp_path, wanted)) == warns


@pytest.mark.parametrize(
    "change",
    [
        lambda key: key.removeprefix(PREFIX),
        lambda key: key.replace(".weight", ".default.weight").replace("_vector", "_vector.default.weight"),
        lambda key: key.replace(".weight", ".my-sft.weight"),
        lambda key: f"module.{key}",
        lambda key: f"_orig_mod.{key}",
        lambda key: PREFIX + key,
        lambda key: key.replace(".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp."),
    ],
)
def test_a_state_dict_that_was_saved_by_hand(tmp_path, base, change):
    wanted = expected(base, save_adapter(tmp_path, base, use_dora=True))
    rename(tmp_path, change)
    assert_same(base, tmp_path, wanted)


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
        {"init_lora_weights": "nora"},
        {"velora_config": {}},
        {"monteclora_config": {}},
    ],
    ids=str,
)
def test_a_variant_gives_the_trained_models_logits(tmp_path, base, options):
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "down_proj"], **options)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += 0.1 * torch.randn_like(parameter) * (".lora_A." in name or ".lora_B." in name)
        model.save_pretrained(tmp_path)
        assert_same(base, tmp_path, model(torch.tensor([TOKENS])).logits[0])


def test_gemma_3_in_the_older_layout_with_lora_on_its_vision_tower(tmp_path):
    torch.manual_seed(0)
    text = {
        "vocab_size": 301,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "head_dim": 16,
    }
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, image_token_index=300)
    AutoModelForCausalLM.from_config(config).save_pretrained(base := tmp_path / "base")
    wanted = expected(
        base, adapter := save_adapter(tmp_path / "a", base, target_modules=["q_proj", "v_proj"])
    )
    assert any("vision_tower" in key for key in load_file(adapter / WEIGHTS))
    assert_same(base, adapter, wanted)

    rename(adapter, lambda key: key.replace("model.language_model.", "language_model.model."))
    edit_json(adapter / CONFIG, target_modules=r"language_model\.model\.layers\.\d+\.self_attn\.[qv]_proj")
    assert_same(base, adapter, wanted)


@pytest.mark.parametrize("dora", [False, True])
def test_an_mlx_adapter(tmp_path, base, dora):
    peft = save_adapter(tmp_path / "peft", base, r=4, lora_alpha=8, use_dora=dora)
    names = {".lora_A.weight": ".lora_a", ".lora_B.weight": ".lora_b", ".lora_magnitude_vector": ".m"}
    tensors = {
        key.removeprefix(PREFIX).replace(old, new): tensor.t().contiguous()
        for key, tensor in load_file(peft / WEIGHTS).items()
        for old, new in names.items()
        if key.endswith(old)
    }
    save_file(tensors, tmp_path / "adapters.safetensors")
    config = {
        "fine_tune_type": "dora" if dora else "lora",
        "lora_parameters": {"rank": 4, "scale": 2.0},
        "iters": 9,
    }
    (tmp_path / CONFIG).write_text(json.dumps(config))

    assert adapter_digest(tmp_path)
    assert assert_same(base, tmp_path, expected(base, peft)) == ()


@pytest.mark.parametrize("tied", [False, True])
def test_tinkers_lora_on_the_head_and_on_attention_alone(tmp_path, tied):
    base = save_weights(tmp_path / "base", vocab_size=301, tie_word_embeddings=tied)
    options = {"target_modules": ["q_proj", "o_proj", "lm_head"], "saving": {"save_embedding_layers": False}}
    wanted = expected(base, save_adapter(tmp_path, base, **options))
    rename(tmp_path, lambda key: key.replace("lm_head", "model.unembed_tokens"))
    edit_json(tmp_path / CONFIG, target_modules="all-linear")
    assert_same(base, tmp_path, wanted)

    kept = {key: each for key, each in load_file(tmp_path / WEIGHTS).items() if "1.self_attn.q" not in key}
    save_file(kept, tmp_path / WEIGHTS)
    with pytest.raises(LoadError, match="lacks the tensor"):
        logits(base, tmp_path)


def test_a_gguf_adapter(tmp_path, base):
    peft, config = save_adapter(tmp_path / "peft", base, r=4, lora_alpha=8), read_config(base)
    writer = gguf.GGUFWriter(path := tmp_path / "a.gguf", "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 8)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, tensor in load_file(peft / WEIGHTS).items():
        module, matrix, _ = key.removeprefix(PREFIX).rsplit(".", 2)
        if module.endswith(("q_proj", "k_proj")) and matrix == "lora_B":
            tensor = tensor.reshape(-1, 2, config.head_dim // 2, 4).swapaxes(1, 2).reshape(tensor.shape)
        writer.add_tensor(f"{names.get_name(module)}.weight.{matrix.lower()}", tensor.float().numpy())
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    assert_same(base, sources.fetch(str(path)), expected(base, peft))


@pytest.mark.parametrize("read", [adapter_digest, read_config])
def test_a_trainers_folder_names_its_checkpoints(tmp_path, read):
    for step in (10, 5):
        (tmp_path / f"checkpoint-{step}").mkdir()
    with pytest.raises(LoadError, match=r"checkpoint-5, checkpoint-10\. Name one, such as .*checkpoint-10"):
        read(tmp_path)


def test_a_base_with_only_pickled_weights(tmp_path, base):
    wanted = expected(base, adapter := save_adapter(tmp_path / "a", base))
    copy = shutil.copytree(base, tmp_path / "base")
    torch.save(load_file(base / "model.safetensors"), copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    assert_same(copy, adapter, wanted)


def test_yarn_lengthens_the_context_by_itself(tmp_path, base):
    copy, positions = shutil.copytree(base, tmp_path / "base"), read_config(base).max_position_embeddings
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": positions}
    edit_json(copy / "config.json", rope_parameters=None, rope_scaling=yarn, rope_theta=10000.0)
    assert load(copy, CpuKernels(1)).max_model_len == 4 * positions
