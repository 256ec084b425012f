"""Each native family against transformers and PEFT, cut into chunks and batched beside other adapters."""

from functools import cache

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from app.errors import LoadError
from app.kernels.cpu import CpuKernels
from app.kernels.interface import NO_STATE, Span
from app.kernels.reference import ReferenceKernels
from app.lora.loading import load_adapter
from app.models.interface import ModelInput
from app.models.native import NativeDecoder
from app.sources import fetch
from tests.checkpoints import save_adapter
from tests.models.families import DELTA_NET, FAMILIES, GEMMA4, WINDOWS, save_family, save_multimodal
from tests.models.parity import TOKENS, assert_parity, expected, load, run_together

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")


def every_linear_layer(base):
    """The options of an adapter on all linear layers, experts and routers."""
    model = AutoModelForCausalLM.from_pretrained(base)
    linear = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    suffixes = (
        "experts.gate_up_proj",
        "experts.down_proj",
        ".gate.weight",
        "router.weight",
        "o_a_proj.weight",
    )
    stacks = [name for name, _ in model.named_parameters() if name.endswith(suffixes)]
    return {
        "target_modules": [name for name in linear if name != "lm_head"],
        "target_parameters": stacks or None,
    }


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return cache(lambda family: save_family(tmp_path_factory.mktemp("base"), family))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tmp_path, bases, family):
    base = bases(family)
    adapters = [
        save_adapter(tmp_path / "all", base, lora_alpha=4, **every_linear_layer(base)),
        save_adapter(tmp_path / "usual", base, seed=1, r=3, lora_alpha=2),
    ]
    exact = [expected(base, adapter) for adapter in [None, *adapters]]
    for kernels in (CpuKernels(2), ReferenceKernels(torch.device("cpu"), torch.float32)):
        decoder = load(base, kernels)
        assert isinstance(decoder, NativeDecoder)
        loras = [None, *(load_adapter(folder, decoder).lora for folder in adapters)]
        ours = run_together(decoder, loras, [TOKENS] * 3)
        torch.testing.assert_close(ours, torch.stack(exact), atol=5e-4, rtol=1e-4)
    assert min((logits - exact[0]).abs().max() for logits in exact[1:]) > 0.1


@pytest.mark.parametrize("family", FAMILIES)
def test_a_row_does_not_depend_on_its_batch_or_its_chunks(bases, family):
    decoder = load(bases(family), CpuKernels(2, fast=True), "int8")
    [alone] = run_together(decoder, [None], [TOKENS], cuts=range(46))
    beside = run_together(decoder, [None] * 3, [TOKENS[::-1], TOKENS, TOKENS[1:] + TOKENS[:1]])
    assert torch.equal(alone, beside[1])


@pytest.mark.parametrize("family", ["granite 4", "mixtral", "gpt-oss", "qwen3.5", "gemma4"])
def test_a_rows_logits_do_not_depend_on_which_others_are_wanted(tmp_path, bases, family):
    decoder = load(base := bases(family), CpuKernels(2, fast=True))
    plain = save_adapter(tmp_path / "plain", base, **every_linear_layer(base))
    corrected = save_adapter(tmp_path / "corrected", base, seed=1, modules_to_save=["norm", "lm_head"])
    loras = [load_adapter(each, decoder).lora if each else None for each in (plain, None, corrected, plain)]
    spans = [Span(0, 12, [i], lora, state_slots=[NO_STATE, *[i] * 12]) for i, lora in enumerate(loras)]

    def logits(rows):
        return decoder.forward_on_device(ModelInput(TOKENS[:12] * 4, spans, rows))

    rows = [10, 11, 35, 47]  # the second sequence is in the middle of its prompt
    assert (logits(rows) == logits(range(48))[rows]).all()
    assert len(logits([])) == 0


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "gemma4",
            {"modules_to_save": ["q_norm", "k_norm", "norm", "per_layer_projection_norm"], "use_dora": True},
        ),
        ("granite 4", {"modules_to_save": ["input_linear", "lm_head"], "target_modules": ["q_proj"]}),
        ("granite with mamba", {"modules_to_save": ["norm", "router"], "target_modules": ["in_proj"]}),
        ("qwen3.5", {"modules_to_save": ["norm", "input_layernorm", "q_norm"], "use_dora": True}),
        ("mixtral", {"modules_to_save": ["gate"], "target_modules": ["q_proj"]}),
        ("gpt-oss", {"modules_to_save": ["router"], "target_modules": ["q_proj"], "bias": "lora_only"}),
        ("deepseek", {"target_modules": ["kv_b_proj"], "r": 70, "lora_alpha": 16, "use_rslora": True}),
        ("deepseek v4", {"modules_to_save": ["kv_norm", "input_layernorm"], "use_dora": True}),
    ],
)
def test_other_features_of_peft(tmp_path, bases, kernels, family, options):
    assert_parity(bases(family), [save_adapter(tmp_path, bases(family), **options)], kernels)


def test_an_adapter_that_trains_a_recurrence_is_refused(tmp_path, bases):
    save_adapter(tmp_path, bases("qwen3.5"), target_modules=["q_proj"], modules_to_save=["conv1d"])
    with pytest.raises(LoadError, match=r"conv1d.weight, which all rows"):
        load_adapter(tmp_path, load(bases("qwen3.5"), CpuKernels(1)))


@pytest.mark.parametrize(
    "family",
    ["gemma4 with experts", "qwen3-next", "gpt-oss", "deepseek", "deepseek v4", "granite with mamba"],
)
def test_half_precision_stays_close(bases, family):
    [ours] = run_together(
        load(bases(family), ReferenceKernels(torch.device("cpu"), torch.bfloat16)), [None], [TOKENS]
    )
    exact = expected(bases(family), None)
    assert ((ours - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.1  # a few rows choose other experts


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {
    "mistral3": ("mistral", {}, VISION | {"model_type": "pixtral", "head_dim": 8}),
    "gemma3": ("gemma3_text", WINDOWS, VISION),
    "gemma4": (
        "gemma4_text",
        GEMMA4 | {"hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": 301},
        VISION | {"num_key_value_heads": 2, "head_dim": 8},
    ),
    "qwen3_5": (
        "qwen3_5_text",
        DELTA_NET,
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 72},
    ),
}


@pytest.mark.parametrize("architecture", MULTIMODAL)
def test_the_text_model_of_a_multimodal_checkpoint_with_adapters_trained_on_either(tmp_path, architecture):
    base = save_multimodal(tmp_path / "base", architecture, *MULTIMODAL[architecture])
    whole = AutoModelForImageTextToText.from_pretrained(base, attn_implementation="eager")
    text = AutoModelForCausalLM.from_config(whole.config.text_config, attn_implementation="eager")
    text.model, text.lm_head = (
        AutoModelForImageTextToText.from_pretrained(base).model.language_model,
        whole.lm_head,
    )
    decoder, loras, exact = load(base, CpuKernels(1)), [], []
    for name, model in {"whole": whole, "text": text}.items():
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
        model.save_pretrained(tmp_path / name)
        loras.append(load_adapter(tmp_path / name, decoder).lora)
        with torch.no_grad():
            exact.append(model(input_ids=torch.tensor([TOKENS])).logits[0])
    torch.testing.assert_close(
        run_together(decoder, loras, [TOKENS] * 2), torch.stack(exact), atol=5e-4, rtol=1e-4
    )


@pytest.mark.slow
def test_real_weights(tmp_path):
    base = fetch("ibm-granite/granite-4.0-350m")
    assert_parity(base, [save_adapter(tmp_path, base, lora_alpha=1)], CpuKernels(2))


def test_a_granite_4_adapter_fits_the_architecture_that_its_gguf_file_has(tmp_path, bases):
    original, dense = bases("granite 4"), save_family(tmp_path / "dense", "granite", intermediate_size=50)
    tensors = load_file(original / "model.safetensors")
    for name in [name for name in tensors if "shared_mlp" in name]:
        layer, weight = name.partition("shared_mlp")[0], tensors.pop(name)
        parts = (
            {"down": weight} if "output" in name else dict(zip(["gate", "up"], weight.chunk(2), strict=True))
        )
        tensors |= {f"{layer}mlp.{part}_proj.weight": each.clone() for part, each in parts.items()}
    save_file(tensors, dense / "model.safetensors")
    adapter, decoder = save_adapter(tmp_path / "a", original), load(dense, CpuKernels(1))
    [ours] = run_together(decoder, [load_adapter(adapter, decoder).lora], [TOKENS])
    torch.testing.assert_close(ours, expected(original, adapter), atol=5e-4, rtol=1e-4)
