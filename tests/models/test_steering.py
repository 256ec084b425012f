"""Steered decoders, against forward hooks on transformers."""

import pytest
import torch

from app.config import GeneratorConfig
from app.engine.model_runner import add_steering
from app.engine.steering import load_directions
from app.errors import LoadError
from app.kernels.cpu import CpuKernels
from app.lora.loading import load_adapter
from app.models.registry import load_decoder
from app.models.transformers.model import TransformersModel
from tests.checkpoints import save_adapter, save_weights
from tests.models.families import FAMILIES, GRANITE, save_family
from tests.models.parity import TOKENS, run_together
from tests.steering import hooked_model, save_directions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ALL = {"heads": -0.4, "ffn": 1.5, "both": 0.7, "added": 0.5}
SMALL = {"vocab_size": 301, "pad_token_id": 0}


def steered_decoder(base, config, kernels):
    directions = load_directions(GeneratorConfig(source=str(base), steering=config), base)
    decoder = load_decoder(base, kernels)
    add_steering(decoder, list(directions.values()))
    decoder.allocate_kv_cache(max_model_len=64, num_blocks=32, num_states=8)
    return decoder


def assert_like_hooks(base, config, kernels, rows):
    """Each of `rows` is an adapter and some scales. They share a batch with the plain model."""
    decoder, rows = steered_decoder(base, config, kernels), [(None, {}), *rows]
    loras = [adapter and load_adapter(adapter, decoder).lora for adapter, _ in rows]
    steering = [[scales.get(name, 0) for name in sorted(config)] if scales else () for _, scales in rows]
    ours = run_together(decoder, loras, [TOKENS] * len(rows), steering=steering)
    for logits, (adapter, scales) in zip(ours, rows, strict=True):
        with torch.no_grad():
            expected = hooked_model(base, config, scales, adapter)(torch.tensor([TOKENS])).logits[0]
        torch.testing.assert_close(logits, expected, atol=5e-4, rtol=1e-4)
    assert all((logits - ours[0]).abs().max() > 0.1 for logits in ours[1:])
    return decoder


def test_each_site_and_all_together_in_a_batch_with_adapters(tmp_path, kernels):
    base = save_weights(tmp_path / "base", num_hidden_layers=4, **SMALL)
    plain, dora = save_adapter(tmp_path / "a", base), save_adapter(tmp_path / "b", base, use_dora=True)
    rows = [(None, {name: scale}) for name, scale in ALL.items()] + [(plain, {}), (plain, ALL), (dora, ALL)]
    assert_like_hooks(base, save_directions(tmp_path, base), kernels, rows)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_native_family(tmp_path, family):
    base = save_family(tmp_path / "base", family)
    assert_like_hooks(base, save_directions(tmp_path, base), CpuKernels(2), [(None, ALL)])


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("gpt2", {}),
        ("gemma2", {"sliding_window": 9}),  # a norm after each module
        ("phi", {}),  # attention and the FFN side by side
        ("opt", {"ffn_dim": 107, "word_embed_proj_dim": 72, "init_std": 0.2}),  # no module for the FFN
        ("granite", GRANITE | {"hidden_act": "gelu"}),  # a scale on what is added
    ],
)
def test_the_transformers_fallback(tmp_path, kernels, architecture, overrides):
    base = save_weights(tmp_path / "base", architecture, **SMALL | overrides)
    decoder = assert_like_hooks(base, save_directions(tmp_path, base), kernels, [(None, ALL)])
    assert isinstance(decoder, TransformersModel)


def test_a_model_that_norms_its_residual_stream_takes_only_control_vectors(tmp_path, kernels):
    shape = {"ffn_dim": 107, "word_embed_proj_dim": 72, "init_std": 0.2}
    base = save_weights(tmp_path / "base", "opt", do_layer_norm_before=False, **SMALL | shape)
    config = save_directions(tmp_path, base)
    with pytest.raises(
        LoadError, match=r"Cannot steer the architecture 'opt' at the site `ffn`.*control vector"
    ):
        steered_decoder(base, {"ffn": config["ffn"]}, kernels)
    assert_like_hooks(base, {"added": config["added"]}, kernels, [(None, {"added": 1})])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:invalid value")
def test_triton_in_prefill_and_through_a_graph(tmp_path, monkeypatch):
    from tests.kernels.triton_device import DEVICE  # isort: skip (it skips the test where there is no Triton)

    from app.kernels.cuda import CudaKernels, attention

    monkeypatch.setattr(attention, "TARGET_PROGRAMS", 4)  # the interpreter takes milliseconds for each
    base = save_weights(tmp_path / "base", **SMALL)
    rows = [(save_adapter(tmp_path / "a", base, target_modules=["down_proj"]), ALL), (None, {"ffn": -1})]
    assert_like_hooks(base, save_directions(tmp_path, base), CudaKernels(DEVICE, torch.float32), rows)
