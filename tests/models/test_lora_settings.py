"""Our reading of an adapter's config, against PEFT's own."""

import dataclasses
import random
import re

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils import constants
from peft.utils.other import get_pattern_key

from app.lora.config import PEFT_KEYS
from app.lora.settings import EMBEDDING_LAYER_NAMES, LoraSettings, pattern_key

MODULES = [
    "lm_head",
    "model.embed_tokens",
    "h.1.attn.c_attn",
    "transformer.h.1.attn.c_attn",
    "model.layers.0.self_attn.q_proj",
    "model.layers.1.self_attn.q_proj",
    "model.layers.11.mlp.gate_up_proj",
    "model.layers.1.mlp.experts.0.up_proj",
    "model.language_model.layers.0.mlp.up_proj",
]
NAMES = [*MODULES, "q_proj", "up_proj", "proj", "c_attn", "mlp", "self_attn.q_proj", "1.self_attn.q_proj"]
REGEXES = [r".*\.q_proj", "q_proj", r".*layers\.1.*", ".*(up|q)_proj", "^model.layers.0.self_attn.q_proj"]


def test_we_know_pefts_keys_and_defaults():
    theirs = LoraConfig()
    assert {field.name for field in dataclasses.fields(theirs)} <= PEFT_KEYS
    assert all((getattr(theirs, key) or None) == (value or None) for key, value in LoraSettings())
    assert list(EMBEDDING_LAYER_NAMES) == constants.EMBEDDING_LAYER_NAMES


def test_modules_are_selected_as_peft_selects_them():
    draw, outcomes = random.Random(0), set()

    def modules():
        return draw.choice(REGEXES) if draw.random() < 0.3 else draw.sample(NAMES, 3)

    for _ in range(600):
        fields = {"target_modules": modules(), "exclude_modules": draw.choice([[], modules()])}
        fields["modules_to_save"] = draw.sample(NAMES, draw.randrange(2))
        if isinstance(fields["target_modules"], list) and draw.random() < 0.6:
            fields["layers_to_transform"] = draw.choice([0, 1, [], [0, 11]])
            fields["layers_pattern"] = draw.choice(["", [], "layers", ["h", "experts"]])
        ours, theirs = LoraSettings(**fields), LoraConfig(**fields)
        keys = draw.sample(NAMES + REGEXES, 3)
        for module in MODULES:
            match = check_target_module_exists(theirs, module)
            expected = bool(match) if isinstance(match, bool | re.Match | None) else "excluded"
            assert ("excluded" if ours.excludes(module) else ours.includes(module)) == expected, fields
            assert (pattern_key(keys, module) or module) == get_pattern_key(keys, module)
            outcomes.add(expected)
    assert outcomes == {True, False, "excluded"}
