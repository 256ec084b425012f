"""Telling a copy of a model from another model, by names and by weights."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from app import sources
from app.messages import BaseIdentity
from app.sources.base_identity import identify, is_named_base, is_recorded_base
from tests.checkpoints import save_weights
from tests.gguf_files import save_gguf

LLAMA, QWEN = "meta-llama/Llama-3.1-8B-Instruct", "Qwen/Qwen2.5-7B-Instruct"


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        (LLAMA, "unsloth/Meta-Llama-3.1-8B-Instruct", True),
        (LLAMA, "unsloth/Llama-3.1-8B-Instruct-unsloth-bnb-4bit", True),
        (LLAMA, "RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16", True),
        (LLAMA, "RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8-dynamic", True),
        (LLAMA, "mlx-community/Meta-Llama-3.1-8B-Instruct-4bit", True),
        (LLAMA, "bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Meta-Llama-3.1-8B-Instruct-IQ4_XS.gguf", True),
        (LLAMA, "someone/collection:llama-3.1-8b-instruct.Q4_K_M.gguf", True),
        (LLAMA, "/srv/Llama-3.1-8B-Instruct/", True),
        (LLAMA, "/srv/meta-llama-Llama-3.1-8B-Instruct", True),
        (LLAMA, "/srv/llama-3-1-8b-instruct/model.gguf", True),
        (LLAMA, "/srv/hub/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/0e9e39f", True),
        (QWEN, "Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4", True),
        (QWEN, "/srv/modelscope/Qwen2___5-7B-Instruct", True),
        (QWEN, "/srv/qwen2.5-7b-instruct-q4_k_m-00001-of-00002.gguf", True),
        ("unsloth/gemma-3-1b-it", "bartowski/google_gemma-3-1b-it-GGUF:google_gemma-3-1b-it-Q8_0.gguf", True),
        ("meta-llama/Llama-2-7b-chat-hf", "TheBloke/Llama-2-7B-Chat-AWQ", True),
        ("microsoft/phi-2", "TheBloke/phi-2-GGUF:phi-2.Q4_K_M.gguf", True),
        ("microsoft/phi-2", "/srv/phi-2", True),
        (LLAMA, "meta-llama/Llama-3.1-8B", False),
        (LLAMA, "meta-llama/Meta-Llama-3-8B-Instruct", False),
        (LLAMA, "unsloth/Meta-Llama-3.1-8B-bnb-4bit", False),
        (LLAMA, "NousResearch/Hermes-3-Llama-3.1-8B", False),
        (LLAMA, "/srv/Llama-3.1-8B", False),
        (LLAMA, "/srv/Meta-Llama-3-8B-Instruct.Q8_0.gguf", False),
        (LLAMA, "/srv/hub/models--meta-llama--Llama-3.1-8B/snapshots/d04e592", False),
        (QWEN, "/srv/Qwen2.5-Coder-7B-Instruct", False),
        ("Qwen/Qwen3-4B", "Qwen/Qwen3-4B-Base", False),
        ("Qwen/Qwen3-4B", "unsloth/Qwen3-4B-Instruct-2507-GGUF:Qwen3-4B-Instruct-2507-Q8_0.gguf", False),
        ("mistralai/Mistral-7B-Instruct-v0.2", "mistralai/Mistral-7B-Instruct-v0.3", False),
        ("microsoft/phi-1_5", "microsoft/phi-2", False),
        (LLAMA, "/opt/ml/model", None),
        (LLAMA, "/srv/llama-8b-chat", None),
        (LLAMA, "/srv/Llama-3.1-8B-Instruct-copy", None),
        (LLAMA, "/srv/models/model.gguf", None),
        (LLAMA, "./outputs/merged", None),
    ],
)
def test_names_tell_copies_from_other_models(first, second, is_same):
    for named, served in ((first, second), (second, first)):
        assert is_named_base(named, BaseIdentity(served)) is is_same


@pytest.mark.parametrize(
    "name", ["outputs/merged", "models/llama", "base", "C:\\models\\base", "x" * 9999, "\0"]
)
def test_a_folder_on_the_training_machine_is_no_mismatch(name):
    assert is_named_base(name, BaseIdentity(LLAMA)) is None


@pytest.fixture
def models(tmp_path, monkeypatch):
    """An original, its copies, and two models that were tuned from it. Their names tell nothing."""
    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path / "cache"))
    original = save_weights(tmp_path / "original", hidden_size=96, intermediate_size=64, head_dim=16)

    def edited(name, edit):
        path = shutil.copytree(original, tmp_path / name) / "model.safetensors"
        save_file({key: edit(key, weight) for key, weight in load_file(path).items()}, path)
        return path.parent

    paths = {
        "original": original,
        "moved": edited("moved", lambda _, weight: weight),
        "bfloat16": edited("half", lambda _, weight: weight.to(torch.bfloat16)),
        "tuned": edited("tuned", lambda _, weight: weight * 1.02),
        "merged": edited("merged", lambda key, weight: weight * (1.02 if "v_proj" in key else 1)),
    }
    for name in ("original", "tuned"):
        save_gguf(file := tmp_path / f"{name}.gguf", paths[name], "llama", quantised=True)
        paths[f"{name} GGUF"] = file
    return {name: identify(str(path), None, sources.fetch(str(path))) for name, path in paths.items()}


def test_weights_tell_copies_from_other_models(models):
    original, copies = models["original"], {"original", "moved", "bfloat16", "original GGUF"}
    expected = {name: name in copies for name in models}
    assert {name: is_named_base(original.source, base) for name, base in models.items()} == expected
    shutil.rmtree(original.source)
    assert {name: is_recorded_base(original, base) for name, base in models.items()} == expected


def test_other_weights_under_the_same_source_are_noticed(models):
    recorded = models["original"]
    shutil.copytree(models["merged"].source, recorded.source, dirs_exist_ok=True)
    assert is_recorded_base(recorded, identify(recorded.source, None)) is False


def test_without_weights_only_the_same_source_or_a_copys_name_will_do():
    recorded = BaseIdentity("/srv/runs/1/merged")
    assert is_recorded_base(recorded, recorded) is True
    assert is_recorded_base(recorded, BaseIdentity("/srv/runs/2/merged")) is None
    assert is_recorded_base(BaseIdentity(QWEN), BaseIdentity(f"{QWEN}-AWQ")) is True
