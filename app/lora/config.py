"""Reads `adapter_config.json`, and works out what PEFT would do to each module of a base model."""

import json
import math
import re
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from app.errors import LoadError
from app.lora.layouts import is_for_text, is_for_vision, spellings
from app.lora.settings import EMBEDDING_LAYER_NAMES, LoraSettings, pattern_key
from app.models.interface import NamedModules
from app.sources.adapter_files import INTERLEAVED_ROPE

Number = TypeVar("Number", int, float)

# Many variants of LoRA save tensors that pass every shape check, so the config must pass an allow-list.
_SUPPORTED_KEYS = set(LoraSettings.model_fields)
# PEFT knows these, and they only concern training, or how it holds the model.
_IGNORED_KEYS = {
    "auto_mapping",
    "fan_in_fan_out",  # says how the base stores its weights; LoRA's are saved alike either way
    "inference_mode",
    "lora_dropout",
    "megatron_config",
    "megatron_core",
    "monteclora_config",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "use_qalora",  # on the GPTQ models where it has an effect, it gives A another shape
    "velora_config",
    # These configure a method that `init_lora_weights` chooses.
    *(f"{method}_config" for method in ("astra", "corda", "eva", "loftq", "lora_ga")),
    INTERLEAVED_ROPE,
}
# These subtract a low-rank part from the base weights. PEFT recomputes it whenever it loads the adapter.
_RESIDUAL_INITS = ("pissa", "olora")
_ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none", "lora_only", "all"),
    # The others change the base weights by means of data or random numbers that were not saved.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora", *_RESIDUAL_INITS),
}
_UNSET_VALUES: tuple[Any, ...] = (None, False, {}, [])
_VARIANT_KEYS = {"alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "use_bdlora"}
PEFT_KEYS = {*_SUPPORTED_KEYS, *_IGNORED_KEYS, *_ALLOWED_VALUES, *_VARIANT_KEYS}


class PeftAdapterConfig:
    """A PEFT LoRA config, resolved against one base model. An unsupported setting is a `LoadError`."""

    def __init__(
        self,
        path: Path,
        fields: dict[str, Any],
        modules: NamedModules,
        saved: frozenset[str],
        changes_tower: bool = False,
        is_tower: bool = False,
    ) -> None:
        """`saved` names the modules that the adapter has LoRA matrices for.

        With `is_tower`, `modules` are those of the vision tower, and otherwise those of the text model.
        """
        self.path, self._is_own = path, is_for_vision if is_tower else is_for_text
        self.peft_release = _release(str(fields.get("peft_version")))
        self.warnings = _check_fields(path, fields)
        self._peft = peft = _parse_settings(path, fields)
        init = fields.get("init_lora_weights")
        self.residual_init: str | None = init if init in _RESIDUAL_INITS else None
        linear = [each.name for each in modules.projections if not each.is_optional or each.name in saved]
        linear += [each.name for each in modules.latent_projections]
        linear += [each.name for each in modules.grouped_projections]
        if str(peft.target_modules).lower() == "all-linear":
            # PEFT saves the names instead. Other trainers write this, whichever kinds of layer they trained.
            kinds = {re.sub(r"\.\d+\\", r".\\d+\\", re.escape(name)) for name in saved}
            peft.target_modules = "|".join(sorted(kinds))
        self.base_model_name = str(peft.base_model_name_or_path or "") or None
        self.dora, self.lora_bias = peft.use_dora, peft.lora_bias

        embeddings = [modules.embedding.name, modules.lm_head.name]
        self._modules_to_save = set(peft.modules_to_save or ())
        self._targets = {name for name in (*embeddings, *linear) if self.matches(name)}
        if peft.ensure_weight_tying and modules.tied:  # then a change to either applies to both
            if _names_an_embedding(self._modules_to_save):
                self._modules_to_save.update(embeddings)
                self._targets.difference_update(embeddings)
            elif _names_an_embedding(peft.target_modules or ()):
                self._targets.update(embeddings)
        if not (self._targets or changes_tower) and not (
            saved and (modules.experts or modules.in_other_stages)
        ):
            raise LoadError(f"{path} targets no layer of this model.")
        self.trained_tokens = self._trained_tokens(embeddings)

    def targets(self, module: str) -> bool:
        """Return whether the adapter has LoRA matrices for a module."""
        return module in self._targets

    def matches(self, module: str) -> bool:
        """Return whether the config names a linear layer or its weight, whether or not the model has it."""
        is_module = bool(self._peft.target_modules) and _is_target(self._peft, module)
        return self._is_own(module) and (is_module or self.matches_parameter(f"{module}.weight"))

    def matches_parameter(self, parameter: str) -> bool:
        targets = self._peft.target_parameters or ()
        return any(f".{name}".endswith(f".{target}") for target in targets for name in spellings(parameter))

    def saves(self, module: str) -> bool:
        """Return whether `modules_to_save` names a module or its parent, so that it was fully trained."""
        return any(
            f".{saved}." in f".{name}." for saved in self._modules_to_save for name in spellings(module)
        )

    def saves_bias(self, module: str) -> bool:
        """Return whether the adapter has a trained copy of a module's bias."""
        bias = self._peft.bias
        return self.saves(module) or bias == "all" or (bias == "lora_only" and self.targets(module))

    def rank(self, module: str) -> int:
        return self._pattern_value(self._peft.rank_pattern, module, self._peft.r)

    def scaling(self, module: str) -> float:
        alpha = self._pattern_value(self._peft.alpha_pattern, module, self._peft.lora_alpha)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self._peft.use_rslora else rank)

    def _pattern_value(self, pattern: dict[str, Number], module: str, default: Number) -> Number:
        if not pattern:
            return default
        target = f"{module}.weight" if self.matches_parameter(f"{module}.weight") else module
        keys = (pattern_key(pattern, name) for name in spellings(target))
        return next((pattern[key] for key in keys if key is not None), default)

    def _trained_tokens(self, embeddings: list[str]) -> dict[str, list[int]]:
        """Return `trainable_token_indices`, by the full name of the embedding or the LM head."""
        given = self._peft.trainable_token_indices or {}
        trained = {}
        for key, tokens in (given if isinstance(given, dict) else {embeddings[0]: given}).items():
            embedding = next((name for name in embeddings if f".{name}".endswith(f".{key}")), None)
            if embedding is None:
                raise LoadError(f"{self.path} trains tokens of {key}, which is no token embedding or head.")
            if len({token for token in tokens if type(token) is int and token >= 0}) < len(tokens):
                raise LoadError(f"The `trainable_token_indices` of {self.path} are not distinct token ids.")
            trained[embedding] = tokens
        return trained


def _parse_settings(path: Path, fields: dict[str, Any]) -> LoraSettings:
    try:
        return LoraSettings.model_validate({key: value for key, value in fields.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        key = "".join(f" `{key}`" for key in problem["loc"][:1]) or " setting"
        raise LoadError(f"{path} has a wrong{key}: {problem['msg']}.") from None


def _is_target(settings: LoraSettings, module: str) -> bool:
    names = list(spellings(module))
    return any(map(settings.includes, names)) and not any(map(settings.excludes, names))


def _names_an_embedding(modules: str | Iterable[str]) -> bool:
    if isinstance(modules, str):
        return any(re.fullmatch(modules, name) for name in EMBEDDING_LAYER_NAMES)
    return any(module.rpartition(".")[2] in EMBEDDING_LAYER_NAMES for module in modules)


def read_fields(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise LoadError(f"Cannot read {path}: {error}") from error


def _check_fields(path: Path, fields: dict[str, Any]) -> tuple[str, ...]:
    """Raise if a setting asks for a computation that we lack. Return warnings about unknown keys."""
    unknown = []
    for key, value in fields.items():
        allows_any = key in _SUPPORTED_KEYS | _IGNORED_KEYS and key not in _ALLOWED_VALUES
        if allows_any or value in _ALLOWED_VALUES.get(key, _UNSET_VALUES):
            continue
        setting = f"{path} sets `{key}: {json.dumps(value)}`"
        if key in PEFT_KEYS:
            raise LoadError(f"{setting}, which cannot be served exactly.")
        theirs, ours = str(fields.get("peft_version")), version("peft")
        if _release(theirs) > _release(ours):
            raise LoadError(f"{setting}, which PEFT {theirs} may compute in a way that {ours} lacks.")
        unknown.append(key)
    if not fields.get("target_modules") and not fields.get("target_parameters"):
        raise LoadError(f"{path} has no `target_modules`.")
    warning = f"Its config has keys that PEFT does not know, and ignores: {', '.join(unknown)}."
    return (warning,) if unknown else ()


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
