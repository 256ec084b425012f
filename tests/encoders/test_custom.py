import argparse
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer

from app.cli.commands import write_checkpoint
from app.config import CustomModuleConfig, parse_config
from app.encoders.embedder import Embedder
from app.encoders.models.custom_module import build_module
from app.encoders.models.state_dict import read_state
from app.errors import ConfigError, LoadError, ModelFault
from tests.encoders.embedding import TEXTS, ask, embed, load
from tests.encoders.factories import Bag

BAG = "tests.encoders.factories:Bag"
ROOT = Path(__file__).parents[2]


def build(factory=BAG, **options):
    return build_module(CustomModuleConfig(source="unused", factory=factory, **options))


def write(command):
    parser = argparse.ArgumentParser()
    write_checkpoint.configure(parser)
    write_checkpoint.run(parser.parse_args(shlex.split(command)))


@pytest.fixture
def save(tmp_path):
    def save(content):
        torch.save(content, tmp_path / "weights.pt")
        return str(tmp_path / "weights.pt")

    return save


def test_the_fingerprint_follows_the_weights_and_arguments_not_the_file(save):
    state = Bag().state_dict()
    module, bare = build(checkpoint=save(state))
    torch.testing.assert_close(module.state_dict(), state)
    assert not module.training
    wrapped = save({"model_state_dict": state, "epoch": 3})
    assert build(checkpoint=wrapped)[1] == bare
    assert build(checkpoint=wrapped, factory_args={"returns": "flat"})[1] != bare
    assert build()[1] != build()[1]


def test_a_factory_in_the_working_directory_is_known_by_its_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    source = tmp_path / "my_factory.py"
    source.write_text("import torch\ndef build(): return torch.nn.ReLU()\n")
    before = build("my_factory:build")[1]
    assert build("my_factory:build")[1] == before
    source.write_text(source.read_text().replace("ReLU", "GELU"))
    del sys.modules["my_factory"]
    assert build("my_factory:build")[1] != before


@pytest.mark.parametrize("scale", [0.5, torch.tensor([0.5]), torch.arange(4.0), torch.arange(4.0)[:, None]])
def test_int8_with_a_scale_for_the_tensor_or_for_each_row(save, scale):
    weight = torch.arange(16, dtype=torch.int8).view(4, 4)
    content = {"weight": weight, "weight._scale": scale, "bias": torch.ones(4), "quantized": True}
    module, _ = build(checkpoint=save(content), checkpoint_prefix="head")
    torch.testing.assert_close(module.head.weight.data, weight * torch.as_tensor(scale).view(-1, 1))


def test_listed_keys_may_be_missing_or_unexpected(save):
    checkpoint = save({"head.bias": torch.ones(4), "decoder.bias": torch.ones(1)})
    with pytest.raises(LoadError, match=r"lacks head\.weight, which .* has decoder\.bias, which"):
        build(checkpoint=checkpoint, missing_keys=["words.*"])
    module, _ = build(checkpoint=checkpoint, missing_keys=["*.weight"], unexpected_keys=["decoder.bias"])
    assert module.head.bias.tolist() == [1, 1, 1, 1]


INT8 = {"weight": torch.ones(4, 4, dtype=torch.int8), "bias": torch.ones(4)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.nn.Linear(4, 4), "objects other than tensors"),
        ([1, 2], "holds a list"),
        ({"state_dict": {}}, "goes under 'model_state_dict'"),
        ({"head.bias": torch.ones(4)}, "is `checkpoint_prefix` right"),
        ({"weight": torch.ones(4, 5), "bias": torch.ones(4)}, "size mismatch for weight"),
        (INT8 | {"quantized": True}, "'weight' is int8"),
        (INT8 | {"weight._scale": torch.ones(1)}, "needs `quantized: true`"),
        (INT8 | {"weight._scale": torch.ones(3), "quantized": True}, "has 3 values"),
    ],
)
def test_a_bad_checkpoint_gives_the_cause(save, content, message):
    with pytest.raises(LoadError, match=message):
        build(checkpoint=save(content), checkpoint_prefix="head")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factory": "nowhere:build"}, "No module named 'nowhere'"),
        ({"factory": "torch:biuld"}, "no attribute 'biuld'"),
        ({"factory": "builtins:dict"}, "gave a dict"),
        ({"factory": "sys:exit"}, "SystemExit"),
        ({"factory_args": {"dim": 3}}, "unexpected keyword argument 'dim'"),
        ({"checkpoint": "absent.pt"}, "no checkpoint file"),
        ({"checkpoint": __file__}, "is damaged|cannot be loaded"),
        ({"checkpoint": __file__, "checkpoint_prefix": "haed"}, r"\['words', 'head'\]"),
        ({"factory_args": {"returns": "tuple"}}, "a tensor, not a tuple"),
        ({"factory_args": {"returns": "flat"}}, r"must return \[rows, dim\]"),
        ({"factory_args": {"vocabulary": 30000}}, "last id, 30521"),
        ({"factory_args": {"positions": 64}}, "lower `max_length`"),
    ],
)
def test_a_bad_factory_gives_the_cause(minilm, options, message):
    with pytest.raises(LoadError, match=message):
        load(minilm, **{"factory": BAG} | options)


@pytest.mark.parametrize(("returns", "runtime"), [("tokens", "padded"), ("unmasked", "unbatched")])
def test_a_vector_never_depends_on_its_neighbours(minilm, save, returns, runtime):
    module = Bag()
    embedder = load(
        minilm, factory=BAG, factory_args={"returns": returns}, checkpoint=save(module.state_dict())
    )
    rows = AutoTokenizer.from_pretrained(minilm)(TEXTS).input_ids
    expected = [module(torch.tensor([row]), None)[0].mean(0).detach() for row in rows]
    fault, healthy = embedder.encode(
        [ask([[101, 666, 102]]), ask(TEXTS, normalize=False, prompt_name="query")]
    )
    np.testing.assert_allclose(healthy.vectors, np.stack(expected), atol=1e-5)
    assert (type(fault), "an unlucky token" in fault.message) == (ModelFault, True)
    assert embedder.info.runtime == runtime


def test_the_command_converts_a_checkpoint_to_int8(save, tmp_path):
    state = Bag().state_dict()
    state["words.weight"][0] = 0
    original, small = Path(save(state)), tmp_path / "new" / "small.pt"
    write(f"{BAG} --from {original} --int8 --out {small}")
    restored = build(checkpoint=str(small))[0].state_dict()
    for key, weight in state.items():
        assert ((restored[key] - weight).abs() <= weight.abs().amax(-1, keepdim=True) / 253).all()
    assert small.stat().st_size < 0.55 * original.stat().st_size  # a row is 4 bytes and a scale
    with pytest.raises(ConfigError, match="module:function"):
        write(f"model.py --out {small}")
    with pytest.raises(ConfigError, match="Cannot write"):
        write(f"{BAG} --out {tmp_path}")


@pytest.mark.slow
def test_the_example_works_as_its_comment_says(minilm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "examples" / "projected_embedder.yaml").read_text()
    write(text.split("roundhouse write-checkpoint")[1].split("#   roundhouse")[0].replace("\\\n#", ""))
    config = parse_config(yaml.safe_load(text)["applications"][0]["args"]).models["projected"]
    embedder = Embedder("embed", config.model_copy(update={"device": "cpu"}), minilm, threads=1)

    pooled = SentenceTransformer(str(minilm), device="cpu", local_files_only=True).encode(TEXTS[:4])
    expected = pooled @ read_state(Path(config.checkpoint))["weight"].numpy().T
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(embed(embedder, TEXTS[:4]).vectors, expected, atol=1e-5)
