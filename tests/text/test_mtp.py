"""Drafting with a multi-token-prediction layer, against transformers' `MtpModel`."""

import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from app.engine.speculation import mtp
from app.errors import LoadError
from tests.checkpoints import SMOLLM, save_adapter
from tests.models.families import save_family
from tests.steering import save_directions
from tests.text.asking import request, together

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
# How each family's checkpoints name the layer, and its other modules by their names in `MtpModel`.
LAYOUTS = {
    "deepseek": ("model.layers.2.", {"post_norm": "model.layers.2.shared_head.norm"}),
    "qwen3.5": (
        "mtp.layers.0.",
        {
            "enorm": "mtp.pre_fc_norm_embedding",
            "hnorm": "mtp.pre_fc_norm_hidden",
            "eh_proj": "mtp.fc",
            "post_norm": "mtp.norm",
        },
    ),
}


class Model:
    """A random model and MTP layer. `whole` has both, and `file` the layer alone."""

    def __init__(self, folder, family):
        tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
        self.base = save_family(folder / "base", family, vocab_size=len(tokenizer))
        tokenizer.save_pretrained(self.base)
        self.adapters = {"a": save_adapter(folder / "a", self.base, lora_alpha=2)}
        main = self.transformers()
        main.config.num_mtp_layers, main.config.mtp_layer_types = 1, ["full_attention"]
        self.layer = MtpModel(main, 1).eval()
        for parameter in self.layer.layers.parameters():
            parameter.data.normal_(0.5 if parameter.ndim == 1 else 0, 0.2)
        for bias in self.layer.layers.buffers():
            bias.normal_(0, 0.2)

        prefix, names = LAYOUTS[family]
        tensors = {}
        for name, tensor in self.layer.layers[0].state_dict().items():
            module, _, rest = name.removeprefix("mtp_block.").partition(".")
            tensors[f"{names.get(module, prefix + module)}.{rest}"] = tensor.contiguous()
        self.file, self.whole = folder / "mtp.safetensors", shutil.copytree(self.base, folder / "whole")
        save_file(tensors, self.file)
        save_file(load_file(self.base / "model.safetensors") | tensors, self.whole / "model.safetensors")

    def transformers(self):
        return AutoModelForCausalLM.from_pretrained(
            self.base, attn_implementation="eager", experts_implementation="eager"
        )

    @torch.no_grad()
    def drafts(self, name, tokens, count):
        """What `MtpModel` drafts after some tokens, when it is fed its own output to go further."""
        main = self.transformers()
        main = PeftModel.from_pretrained(main, self.adapters[name]) if name in self.adapters else main
        hidden = main(torch.tensor([tokens[:-1]]), output_hidden_states=True, logits_to_keep=1).hidden_states[
            -1
        ]
        ids, start, cache, drafts = torch.tensor([tokens[1:]]), 1, MtpCache(config=self.layer.config), []
        for _ in range(count):
            positions = torch.arange(start, start := start + ids.shape[1])[None]
            hidden = self.layer.forward_layer(0, hidden, positions, cache, input_ids=ids)[:, -1:]
            ids = self.layer.shared_head(hidden).argmax(dim=2)
            drafts.append(ids.item())
        return drafts


@pytest.fixture(scope="module", params=LAYOUTS)
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("mtp"), request.param)


def both(generator):
    return together(generator, [request(name, max_tokens=12) for name in ("base", "a")])


@pytest.mark.parametrize("source", ["its own", "a file"])
def test_the_drafts_are_those_of_transformers_and_the_text_is_unchanged(start, model, monkeypatch, source):
    proposed, propose = {"base": [], "a": []}, mtp.MtpDrafter.propose

    def record(self, counts):
        drafts = propose(self, counts)
        for sequence, draft in drafts.items():
            proposed["a" if sequence.lora else "base"].append((list(sequence.tokens), draft))
        return drafts

    monkeypatch.setattr(mtp.MtpDrafter, "propose", record)
    monkeypatch.setattr(mtp.MtpDrafter, "cost", property(lambda _: 0.0, lambda *_: None), raising=False)
    monkeypatch.setattr(mtp, "MIN_PROBABILITY", 0)
    base, setting = (model.whole, True) if source == "its own" else (model.base, str(model.file))
    answers = both(
        start(base, model.adapters, speculation={"mtp": setting}, max_batch_tokens=30, kv_cache_gb=0.01)
    )

    assert [a.tokens for a in answers] == [
        a.tokens for a in both(start(base, model.adapters, kv_cache_gb=0.01))
    ]
    for name, own in proposed.items():
        assert max(len(draft) for _, draft in own) > 2
        for tokens, draft in own[1::3]:
            assert draft == model.drafts(name, tokens, len(draft))


@pytest.mark.slow
def test_steered_text_is_unchanged(start, model, monkeypatch, tmp_path):
    monkeypatch.setattr(mtp, "MIN_PROBABILITY", 0)
    monkeypatch.setattr(mtp.MtpDrafter, "cost", property(lambda _: 0.0, lambda *_: None), raising=False)
    steering = save_directions(tmp_path, model.base)
    requests = [request(max_tokens=12, steering=scales) for scales in ({}, {"both": 1, "added": 2})]
    drafting = start(model.whole, {}, steering=steering, speculation={"mtp": True})
    wanted = [one.tokens for one in together(start(model.base, {}, steering=steering), requests)]
    assert [one.tokens for one in together(drafting, requests)] == wanted
    assert wanted[0] != wanted[1]
    assert drafting.stats()["drafted_tokens"] > 0


def test_it_drafts_nothing_when_it_is_unsure(start, model, monkeypatch):
    monkeypatch.setattr(mtp.MtpDrafter, "cost", property(lambda _: 0.0, lambda *_: None), raising=False)
    generator = start(model.whole, model.adapters, speculation={"mtp": True}, kv_cache_gb=0.01)
    assert [len(answer.tokens) for answer in both(generator)] == [12, 12]
    assert generator.stats()["drafted_tokens"] == 0


def test_a_checkpoint_without_the_layer_is_refused(start, model):
    with pytest.raises(LoadError, match="has no multi-token-prediction layer"):
        start(model.base, {}, speculation={"mtp": True})
