"""Each family's answers to images equal those of transformers and PEFT."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from app.errors import LoadError
from tests.images.models import (
    FAMILIES,
    chat,
    noise,
    reference,
    reference_processor,
    save_vision_adapter,
    user,
)
from tests.text.asking import alone, request, together

TWO_IMAGES = [
    user("Compare ", noise(50, 30), " with"),
    user("this?", role="assistant"),
    user(noise(21, 40, seed=1), "Yes."),
]
ONE_IMAGE, TEXT = [user(noise(33, 33, seed=2), "What is it?")], [user("No image, but a longer question.")]


def ask(model, messages):
    return request(model, chat(*messages), max_tokens=8, logprobs=0, return_token_ids=True)


def assert_same(answer, expected):
    if isinstance(answer, Exception):
        raise answer
    prompt, tokens, logprobs = expected
    assert list(answer.deltas[0].prompt_token_ids) == prompt
    assert answer.tokens == tokens
    ours = [each.logprob for delta in answer.deltas for each in delta.logprobs]
    assert ours == pytest.approx(logprobs, abs=5e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_images_adapters_and_text_in_one_batch_of_small_chunks(saved, start, family):
    base, adapter = saved(family)
    cases = [("base", TWO_IMAGES), ("a", TWO_IMAGES), ("a", TEXT), ("base", ONE_IMAGE)]
    answers = together(start(base, {"a": adapter}, max_batch_tokens=13), [ask(*case) for case in cases])
    for answer, (model, messages) in zip(answers, cases, strict=True):
        assert_same(answer, reference(base, messages, adapter if model == "a" else None))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
@pytest.mark.parametrize("config", [{"runtime": "torch"}, {"pipeline_stages": 2}], ids=["torch", "pipeline"])
def test_other_runners(saved, start, family, config):
    base, adapter = saved(family)
    answer = alone(start(base, {"a": adapter}, **config), ask("a", TWO_IMAGES))
    assert_same(answer, reference(base, TWO_IMAGES, adapter))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("idefics3", {"target_modules": r".*vision_model.*\.fc1"}),
        ("idefics3", {"target_modules": ["q_proj"], "modules_to_save": ["connector", "post_layernorm"]}),
        (
            "gemma3",
            {"target_modules": ["v_proj"], "modules_to_save": ["multi_modal_projector"], "bias": "all"},
        ),
        ("mistral3", {"target_modules": ["patch_conv", "linear_1", "q_proj"], "use_dora": True}),
        ("qwen3_vl", {"target_modules": ["qkv", "proj"], "rank_pattern": {"qkv": 2}, "use_rslora": True}),
    ],
    ids=["only the tower", "saved modules", "a projector without linear layers", "DoRA", "a convolution"],
)
def test_other_adapters(tmp_path, saved, start, family, settings):
    base, _ = saved(family)
    adapter = save_vision_adapter(tmp_path, base, **settings)
    answer = alone(start(base, {"a": adapter}), ask("a", ONE_IMAGE))
    assert_same(answer, reference(base, ONE_IMAGE, adapter))


def test_an_adapter_in_the_layout_of_transformers_4(tmp_path, saved, start):
    base, _ = saved("gemma3")
    adapter = save_vision_adapter(tmp_path, base, target_modules=["q_proj"])
    expected, weights = reference(base, ONE_IMAGE, adapter), adapter / "adapter_model.safetensors"
    older = {
        key.replace("model.vision_tower.", "vision_tower.vision_model.").replace(
            "model.language_model.", "language_model.model."
        ): tensor
        for key, tensor in load_file(weights).items()
    }
    save_file(older, weights)
    assert_same(alone(start(base, {"a": adapter}), ask("a", ONE_IMAGE)), expected)


def test_experts_in_the_layout_that_qwen_publishes(tmp_path, saved, start):
    original, _ = saved("qwen3_vl_moe")
    weights = shutil.copytree(original, tmp_path / "base") / "model.safetensors"
    tensors = load_file(weights)
    stacks = {name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name}
    assert stacks["model.language_model.layers.0.mlp.experts.down_proj"].shape == (6, 21, 72)
    save_file(tensors | stacks, weights)
    assert_same(alone(start(weights.parent), ask("base", ONE_IMAGE)), reference(original, ONE_IMAGE))


def test_an_adapters_own_processor_is_used(tmp_path, saved, start):
    base, _ = saved("idefics3")
    adapter, whole = save_vision_adapter(tmp_path, base), {"do_image_splitting": False}
    (adapter / "preprocessor_config.json").write_text(
        json.dumps(FAMILIES["idefics3"].image_processor | whole)
    )
    engine = start(base, {"a": adapter})
    assert_same(alone(engine, ask("base", ONE_IMAGE)), reference(base, ONE_IMAGE))
    expected = reference(base, ONE_IMAGE, adapter, processor=reference_processor(base, **whole))
    assert_same(alone(engine, ask("a", ONE_IMAGE)), expected)


def test_a_tensor_that_the_tower_has_no_place_for_fails_only_images(tmp_path, saved, start):
    base, _ = saved("idefics3")
    adapter = save_vision_adapter(tmp_path, base, target_modules=["q_proj", "position_embedding"])
    engine = start(base, {"a": adapter})
    with pytest.raises(LoadError, match=r"would go unused: .*position_embedding"):
        alone(engine, ask("a", ONE_IMAGE))
    assert_same(alone(engine, ask("a", TEXT)), reference(base, TEXT, adapter))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_the_triton_kernels(saved, family):
    """Triton's interpreter must be chosen before it is imported, so this runs in a process of its own."""
    script = f"""
from pathlib import Path
from tests.images.test_vision_families import *
from tests.images.conftest import EngineWithAdapters, GeneratorConfig
base = Path({str(saved(family)[0])!r})
config = GeneratorConfig(source=str(base), runtime="triton", arithmetic="exact", kv_cache_gb=0.01)
engine = EngineWithAdapters(config, base, {{}}, 1)
assert engine.info.runtime == "triton", engine.info
assert_same(alone(engine, ask("base", TWO_IMAGES)), reference(base, TWO_IMAGES))
engine.close()
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
