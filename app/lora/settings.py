"""The settings of PEFT's `LoraConfig` that we compute, and PEFT's rules for which modules they select.

Importing PEFT would take two seconds and 170 MB in every generator. The tests hold these rules to its own.
"""

import re
from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel, PositiveInt, model_validator

EMBEDDING_LAYER_NAMES = ("embed_tokens", "lm_head")
ModulePattern = str | list[str] | None  # a regex for whole names, or names and their endings


class LoraSettings(BaseModel):
    """Some fields of an `adapter_config.json`, with PEFT's defaults."""

    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: ModulePattern = None
    target_parameters: list[str] = []
    exclude_modules: ModulePattern = None
    layers_to_transform: int | list[int] = []
    layers_pattern: str | list[str] = []
    bias: str = "none"
    lora_bias: bool = False
    modules_to_save: list[str] = []
    trainable_token_indices: list[Any] | dict[str, list[Any]] = []
    ensure_weight_tying: bool = False
    base_model_name_or_path: Any = None

    @model_validator(mode="after")
    def _check_bias(self) -> Self:
        if self.lora_bias and self.use_dora:
            raise ValueError("`lora_bias` cannot be combined with DoRA")
        return self

    def excludes(self, module: str) -> bool:
        is_saved = any(re.search(rf"(^|\.){name}($|\.)", module) for name in self.modules_to_save)
        return is_saved or _matches(self.exclude_modules, module)

    def includes(self, module: str) -> bool:
        """Return whether `target_modules` selects a module. Only endings are limited to some layers."""
        targets, layers = self.target_modules, self.layers_to_transform
        if not _matches(targets, module):
            return False
        if isinstance(targets, str) or module in (targets or ()) or layers == []:
            return True
        return self._layer_index(module) in ([layers] if isinstance(layers, int) else layers)

    def _layer_index(self, module: str) -> int | None:
        names = [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern
        prefixes = [rf"(?:^|\.){name}" for name in names] if self.layers_pattern else [r"\.[^.]*"]
        found = (re.search(rf"{prefix}\.(?P<index>\d+)\.", module) for prefix in prefixes)
        return next((int(each["index"]) for each in found if each), None)


def pattern_key(keys: Iterable[str], module: str) -> str | None:
    """Return the first key of a `rank_pattern` or an `alpha_pattern` that applies to a module."""
    return next((key for key in keys if key == module or re.search(rf"(^|\.)({key})$", module)), None)


def _matches(pattern: ModulePattern, module: str) -> bool:
    if isinstance(pattern, str):
        return bool(re.fullmatch(pattern, module))
    return any(f".{module}".endswith(f".{name}") for name in pattern or ())
