"""The transformers fallback, against plain transformers and PEFT."""

import shutil
from contextlib import closing

import pytest
import torch
from transformers import AutoConfig
from transformers.models.gemma.modeling_gemma import GemmaMLP

from app.config import GeneratorConfig
from app.engine.loading import load_base_model
from app.errors import LoadError
from app.kernels.cpu import CpuKernels
from app.kernels.interface import Span
from app.kernels.reference import ReferenceKernels
from app.models.interface import ModelInput
from app.models.transformers.model import TransformersModel
from app.sources import fetch
from tests.checkpoints import save_adapter, save_decoder, save_weights
from tests.models.families import LONG_ROPE
from tests.models.parity import TOKENS, assert_parity, edit_json, expected, load
from tests.text.asking import PROMPT, EngineWithAdapters, request, together

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

ALTERNATING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "gpt2": (torch.float32, {"scale_attn_by_inverse_layer_idx": True}),
    "gemma": (torch.bfloat16, {}),
    "gemma2": (torch.bfloat16, {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 7, **ALTERNATING}),
    "gemma3_text": (torch.bfloat16, {"query_pre_attn_scalar": 7, "hidden_activation": "relu", **ALTERNATING}),
    "phi": (torch.float16, {"partial_rotary_factor": 0.5}),
    "phi3": (torch.bfloat16, {"sliding_window": 9, "hidden_act": "gelu", **LONG_ROPE}),
    "llama": (
        torch.float32,
        {"hidden_act": "gelu", "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}},
    ),
}


def save(folder, architecture, dtype=torch.float32, **overrides):
    return save_weights(folder, architecture, dtype, vocab_size=301, pad_token_id=0, **overrides)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: save(root / name, name, dtype, **overrides) for name, (dtype, overrides) in MODELS.items()}


@pytest.mark.parametrize("architecture", MODELS)
def test_each_architecture(tmp_path, models, kernels, architecture):
    base = models[architecture]
    adapters = [save_adapter(tmp_path / str(rank), base, seed=rank, r=rank, lora_alpha=4) for rank in (3, 8)]
    assert isinstance(assert_parity(base, adapters, kernels), TransformersModel)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "gemma3_text", "phi3"])
def test_a_sequence_goes_on_from_the_blocks_that_another_filled(models, kernels, architecture):
    decoder, size = load(models[architecture], kernels), kernels.block_size
    decoder.forward(ModelInput(TOKENS[:size] + [7] * 5, [Span(0, size + 5, [4, 2])], []))
    logits = decoder.forward(
        ModelInput(TOKENS[size:], [Span(size, 45 - size, [4, 9, 1])], list(range(45 - size)))
    )
    exact = expected(models[architecture], None)[size:]
    torch.testing.assert_close(torch.from_numpy(logits), exact, atol=5e-4, rtol=1e-4)


def test_a_generator_with_a_mixed_batch_the_prefix_cache_and_a_draft(tmp_path):
    base = save_decoder(tmp_path / "base", "gemma2", **MODELS["gemma2"][1])
    adapter = save_adapter(tmp_path / "a", base)
    draft = save_decoder(tmp_path / "draft", "gemma", hidden_size=4)
    config = GeneratorConfig(source=str(base), speculation={"draft_model": str(draft)})
    with closing(EngineWithAdapters(config, base, {"a": adapter}, threads=2, draft=draft)) as generator:
        requests = [request(name, max_tokens=24) for name in ("base", "a")]
        cold, warm = together(generator, requests), together(generator, requests)
        assert generator.stats()["drafted_tokens"] > 0

    assert [answer.cached for answer in cold + warm] == [0, 0, 64, 64]
    for first, second, folder in zip(cold, warm, [None, adapter], strict=True):
        greedy = expected(base, folder, PROMPT + first.tokens[:-1])[-24:].argmax(dim=1).tolist()
        assert first.tokens == second.tokens == greedy


@pytest.mark.slow
def test_real_weights(tmp_path):
    base = fetch("distilbert/distilgpt2")
    adapter = save_adapter(tmp_path, base, target_modules=["c_attn"], fan_in_fan_out=True)
    assert_parity(base, [adapter], CpuKernels(2))


def test_half_precision_passes_the_check_at_load_and_stays_close(models):
    decoder = load(models["gemma3_text"], ReferenceKernels(torch.device("cpu"), torch.bfloat16))
    ours = torch.from_numpy(decoder.forward(ModelInput(TOKENS, [Span(0, 45, range(3))], list(range(45)))))
    exact = expected(models["gemma3_text"], None)
    assert (ours - exact).norm() < 0.05 * exact.norm()


def test_int8_stays_close(models):
    decoder = load(models["gpt2"], CpuKernels(2), "int8")
    ours = torch.from_numpy(decoder.forward(ModelInput(TOKENS, [Span(0, 45, range(3))], list(range(45)))))
    exact = expected(models["gpt2"], None)
    assert 1e-4 < (ours - exact).norm() / exact.norm() < 0.05


@pytest.mark.parametrize("activation", ["silu", "gelu"], ids=["native", "transformers"])
def test_the_context_ends_where_long_rope_would_change_its_frequencies(tmp_path, activation):
    folder = save(tmp_path, "phi3", hidden_act=activation, **LONG_ROPE)
    assert load_base_model(GeneratorConfig(source=str(folder)), folder, threads=1).context_length == 64
    with pytest.raises(LoadError, match="64 positions"):
        load_base_model(GeneratorConfig(source=str(folder), context_length=65), folder, threads=1)


def test_a_draft_with_too_few_positions_is_refused(tmp_path):
    base = save_decoder(tmp_path / "base")
    draft = save_decoder(tmp_path / "draft", "gpt2", max_position_embeddings=100)
    config = GeneratorConfig(source=str(base), speculation={"draft_model": str(draft)})
    with pytest.raises(LoadError, match="draft model has 100 positions"):
        load_base_model(config, base, 1, draft)


def test_phi_is_served_though_it_ships_a_copy_of_its_code(tmp_path, models):
    shutil.copytree(models["phi3"], tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"})
    assert load(tmp_path, CpuKernels(1)).vocab_size == 301


@pytest.mark.parametrize(
    ("architecture", "cause"),
    [
        ("t5", "encoder-decoder"),
        ("vit", "not a causal language model"),
        ("jamba", "linear_attention"),
        ("llama4_text", "chunked_attention"),
        ("bloom", "attention be replaced"),
    ],
)
def test_an_architecture_is_refused_by_its_config(tmp_path, architecture, cause):
    AutoConfig.for_model(architecture).save_pretrained(tmp_path)
    with pytest.raises(LoadError, match=f"'{architecture}'.*{cause}"):
        load(tmp_path, CpuKernels(1))


@pytest.mark.parametrize(
    ("architecture", "overrides", "cause"),
    [
        ("gpt_oss", {"num_local_experts": 4, "sliding_window": 9, "hidden_act": "gelu"}, "attention sinks"),
        ("gemma3_text", {"use_bidirectional_attention": True, **ALTERNATING}, "neither causal"),
    ],
)
def test_an_architecture_is_refused_by_the_attention_it_asks_for(tmp_path, architecture, overrides, cause):
    with pytest.raises(LoadError, match=cause):
        load(save(tmp_path, architecture, **overrides), CpuKernels(1))


def test_a_model_that_mixes_tokens_outside_attention_is_refused(models, monkeypatch):
    forward = GemmaMLP.forward
    monkeypatch.setattr(GemmaMLP, "forward", lambda self, x: forward(self, x + 0.05 * x.cumsum(dim=1)))
    with pytest.raises(LoadError, match="in a packed batch its logits are"):
        load(models["gemma"], CpuKernels(1))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 1}, "unused: model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 100}, r"shape \[72, 107\], not \[72, 100\]"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tmp_path, models, changes, cause):
    shutil.copytree(models["gemma"], tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(LoadError, match=cause):
        load(tmp_path, CpuKernels(1))
