"""An adapter's config, and what PEFT would make of it for each module of one base model."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.constants import EMBEDDING_LAYER_NAMES
from peft.utils.other import get_pattern_key

from app.errors import LoadError
from app.models.interface import Modules

# Many variants of LoRA save tensors that pass every shape check, so the config is held to an allow-list.
_HONOURED = {
    "r",
    "lora_alpha",
    "use_rslora",
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "bias",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "ensure_weight_tying",
    "base_model_name_or_path",
}
_HARMLESS = {
    "auto_mapping",
    "eva_config",
    "fan_in_fan_out",  # says how the base stores its weights; the pairs are saved the same way regardless
    "inference_mode",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none", "lora_only", "all"),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others change the base weights
}
_UNSET: tuple[Any, ...] = (None, False, {}, [])


class AdapterConfig:
    def __init__(self, path: Path, modules: Modules) -> None:
        self.path = path
        self._peft = peft = _read(path)
        self.trained_on = str(peft.base_model_name_or_path or "") or None
        self.dora, self.lora_bias = peft.use_dora, peft.lora_bias

        tables = [modules.embedding.name, modules.head.name]
        names = [*tables, *(projection.name for projection in modules.projections), *modules.elsewhere]
        self._saved = set(peft.modules_to_save or ())
        self._targets = {name for name in names if check_target_module_exists(peft, name)}
        if peft.ensure_weight_tying and modules.tied:  # then what is done to one table is done to both
            if _names_a_table(self._saved):
                self._saved.update(tables)
                self._targets.difference_update(tables)
            elif _names_a_table(peft.target_modules or ()):
                self._targets.update(tables)
        if not self._targets:
            raise LoadError(f"{path} targets no layer of this model.")
        self.trained_tokens = self._trained_tokens(tables)

    def targets(self, module: str) -> bool:
        """Whether it has a LoRA pair."""
        return module in self._targets

    def saves(self, module: str) -> bool:
        """Whether it was trained whole, by itself or as a part of another."""
        return any(f".{saved}." in f".{module}." for saved in self._saved)

    def saves_bias(self, module: str) -> bool:
        bias = self._peft.bias
        return self.saves(module) or bias == "all" or (bias == "lora_only" and self.targets(module))

    def rank(self, module: str) -> int:
        return _setting(self._peft.rank_pattern, module, self._peft.r)

    def scale(self, module: str) -> float:
        alpha, rank = _setting(self._peft.alpha_pattern, module, self._peft.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self._peft.use_rslora else rank)

    def _trained_tokens(self, tables: list[str]) -> dict[str, list[int]]:
        """`trainable_token_indices`, by the full name of the table."""
        given = self._peft.trainable_token_indices or {}
        trained = {}
        for key, tokens in (given if isinstance(given, dict) else {tables[0]: given}).items():
            table = next((name for name in tables if f".{name}".endswith(f".{key}")), None)
            if table is None:
                raise LoadError(f"{self.path} trains tokens of {key}, which is no token embedding or head.")
            if len({token for token in tokens if type(token) is int and token >= 0}) < len(tokens):
                raise LoadError(f"The `trainable_token_indices` of {self.path} are not distinct token ids.")
            trained[table] = tokens
        return trained


def _names_a_table(modules: str | Iterable[str]) -> bool:
    if isinstance(modules, str):
        return any(re.fullmatch(modules, name) for name in EMBEDDING_LAYER_NAMES)
    return any(module.rpartition(".")[2] in EMBEDDING_LAYER_NAMES for module in modules)


def _setting(pattern: dict[str, int] | None, module: str, default: int) -> int:
    return pattern.get(get_pattern_key(list(pattern), module), default) if pattern else default


def _read(path: Path) -> LoraConfig:
    try:
        fields = dict(json.loads(path.read_bytes()))
        for key, value in fields.items():
            is_free = key in _HONOURED | _HARMLESS and key not in _CHOICES
            if not is_free and value not in _CHOICES.get(key, _UNSET):
                raise LoadError(f"{path} sets `{key}: {json.dumps(value)}`, which cannot be served exactly.")
        if not fields.get("target_modules"):
            raise LoadError(f"{path} has no `target_modules`.")
        return LoraConfig(**{key: value for key, value in fields.items() if key in _HONOURED})
    except (OSError, TypeError, ValueError) as error:
        raise LoadError(f"Cannot read {path}: {error}") from error
