"""Says whether a model's weights fit this machine, and which settings would make them fit."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from app.config import BackendConfig, GeneratorConfig
from app.config.generator import MAX_STAGES, StageConfig
from app.errors import LoadError
from app.kernels.memory import device_memory_bytes, gpu_share_bytes
from app.models.footprint import Footprint
from app.models.stages import stage_layers
from app.sources.tensor_table import read_tensor_table

_USABLE = 0.75  # of the memory, for a suggestion; the KV cache and the processes need the rest


@dataclass(frozen=True)
class MemoryPlan:
    """What one replica of a model puts on one machine."""

    config: BackendConfig
    model: Footprint
    draft: Footprint | None
    gpus: Mapping[int, float]  # the share of a GPU of each pipeline stage here; a whole model is stage 0

    @classmethod
    def read(
        cls, config: BackendConfig, revisions: Mapping[str, str | None], gpus: Mapping[int, float]
    ) -> Self:
        """Read the headers of a model's files, at any pinned `revisions`, or raise a `LoadError`."""
        if not config.source or getattr(config, "factory", None):
            raise LoadError("It loads no checkpoint of a known kind.")

        def footprint(source: str, revision: str | None = None) -> Footprint:
            table = read_tensor_table(source, revisions.get(source, revision))
            try:
                return Footprint(table, isinstance(config, GeneratorConfig))
            except (AttributeError, TypeError, ValueError) as error:
                raise LoadError(f"Cannot make sense of the config of {source}: {error}.") from error

        draft = getattr(config, "draft_model", None)
        return cls(config, footprint(config.source, config.revision), draft and footprint(draft), gpus)

    def stage_bytes(self, stage: int) -> int:
        """Return the least that a stage's weights take."""
        config, on_gpu, layers = self._stage_config(stage), self.on_gpu(stage), None
        if isinstance(config, GeneratorConfig) and config.pipeline_stages:
            layers = stage_layers(config.pipeline_stages, self.model.num_layers)[stage]
        draft = self.draft.weight_bytes(config, on_gpu) if self.draft else 0
        return self.model.weight_bytes(config, on_gpu, layers) + draft

    def on_gpu(self, stage: int) -> bool:
        device = self._stage_config(stage).device
        return device == "cuda" or (device == "auto" and self.gpus[stage] > 0)

    @property
    def host_bytes(self) -> int:
        return sum(self.stage_bytes(stage) for stage in self.gpus if not self.on_gpu(stage))

    def refusal(self) -> str | None:
        """Return why the weights cannot fit, and what to do about it, or None if they may fit."""
        if not (shortage := self._shortage(1)):
            return None
        remedies = list(self._remedies())
        advice = f"It would fit with {', or with '.join(remedies)}" if remedies else "Choose a smaller model"
        return f"Its weights need at least {shortage}. {advice}."

    def _shortage(self, usable: float) -> str | None:
        """Describe the first device that is too small, if this part of each may be used."""
        if self.host_bytes > usable * (memory := device_memory_bytes("cpu")):
            return f"{format_gb(self.host_bytes)}, and this machine has {format_gb(memory)}"
        for stage in filter(self.on_gpu, self.gpus):
            share = gpu_share_bytes(self.gpus[stage] or 1)
            if share is not None and self.stage_bytes(stage) > usable * share:
                return f"{format_gb(self.stage_bytes(stage))}, and its share of a GPU has {format_gb(share)}"
        return None

    def _stage_config(self, stage: int) -> BackendConfig:
        config = self.config
        return (
            config.on_stage(stage)
            if isinstance(config, GeneratorConfig) and config.pipeline_stages
            else config
        )

    def _with(self, **settings: Any) -> Self:
        return replace(self, config=self.config.model_copy(update=settings))

    def _remedies(self) -> Iterator[str]:
        """Yield settings with which the weights would fit, with room to spare."""
        is_generator, has_gpu = isinstance(self.config, GeneratorConfig), any(map(self.on_gpu, self.gpus))
        defaults = {"arithmetic": "fast", "dtype": "auto", "runtime": "auto"}
        base: dict[str, Any] = {k: v for k, v in defaults.items() if getattr(self.config, k, v) != v}
        kinds = ("int8", "int4") if is_generator else () if has_gpu else ("int8",)
        roundings = [base, *(base | {"quantization": kind} for kind in kinds)]
        if fitting := next((each for each in roundings if not self._with(**each)._shortage(_USABLE)), None):
            yield _as_yaml(fitting)
        if has_gpu and not replace(self, gpus={k: math.ceil(v) for k, v in self.gpus.items()})._shortage(
            _USABLE
        ):
            yield "`num_gpus: 1`"
        is_split = bool(getattr(self.config, "pipeline_stages", None))
        if has_gpu and not is_split:
            base |= {"device": "cpu"}
            if not self._with(**base)._shortage(_USABLE):
                yield _as_yaml(base)
        if is_generator and _is_native(self.model.config):
            if not (has_gpu and is_split) and (budget := self._with(**base)._expert_budget_gb()):
                yield _as_yaml(base | {"expert_cache_gb": budget})
            if count := self._stages_needed():
                yield f"`pipeline_stages: {count}`, each on a {'GPU' if has_gpu else 'machine'} like this one"

    def _expert_budget_gb(self) -> float:
        """Return the largest round `expert_cache_gb` that fits, if it holds a layer's experts, or else 0."""
        spare = _USABLE * device_memory_bytes("cpu") - self._with(expert_cache_gb=2**-30).host_bytes
        gb = spare / len(self.gpus) / 2**30
        gb = math.floor(gb) if gb >= 2 else math.floor(100 * gb) / 100
        experts = self.model.bytes_of(self.config, False, None, experts=True)
        return gb if 0 < experts / max(1, self.model.num_layers) <= gb * 2**30 else 0

    def _stages_needed(self) -> int:
        """Return the fewest even stages that fit if each has a device of its own, or 0."""
        if any(
            getattr(self.config, key) for key in ("draft_model", "mtp", "disk_cache")
        ):  # no split has them
            return 0
        share = float(any(map(self.on_gpu, self.gpus)))
        for count in range(2, min(MAX_STAGES, self.model.num_layers) + 1):
            split = self._with(pipeline_stages=[StageConfig()] * count, device="cuda" if share else "cpu")
            if not any(replace(split, gpus={stage: share})._shortage(_USABLE) for stage in range(count)):
                return count
        return 0


def check_fits(config: BackendConfig, revisions: Mapping[str, str | None], gpus: Mapping[int, float]) -> None:
    """Raise a `LoadError` if a model's weights cannot fit. One whose size is unknown is left to load."""
    plan = None
    with suppress(LoadError):  # downloading or loading it will say what is wrong
        plan = MemoryPlan.read(config, revisions, gpus)
    if plan and (refusal := plan.refusal()):
        raise LoadError(refusal)


def format_gb(nbytes: float) -> str:
    gb = nbytes / 2**30
    return f"{gb:,.0f} GB" if gb >= 100 else f"{gb:.1f} GB" if gb >= 1 else f"{gb:.2g} GB"


def _as_yaml(settings: dict[str, Any]) -> str:
    return " and ".join(f"`{key}: {value}`" for key, value in settings.items())


def _is_native(config: dict[str, Any]) -> bool:
    """Return whether a model has a native decoder, which can be split and can stream its experts."""
    from app.models.registry import NATIVE_MODELS  # it imports torch

    if architecture := config.get("gguf_architecture"):
        return architecture not in ("gemma2", "gpt2")
    return config.get("model_type") in NATIVE_MODELS
