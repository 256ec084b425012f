"""`pipeline_stages`: how a generator is split."""

from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from app.config.base import Device, Dtype, Section

MAX_STAGES = 64


def name_layers(layers: range) -> str:
    return f"{layers[0]}-{layers[-1]}" if len(layers) > 1 else str(layers[0])


class StageConfig(Section):
    """One part of a split model. Where `device`, `dtype` or `threads` is not given, it is the model's."""

    layers: Annotated[list[NonNegativeInt], Field(min_length=2, max_length=2)] | None = None  # first, last
    device: Device | None = None
    dtype: Dtype | None = None
    threads: PositiveInt | None = None
    num_cpus: PositiveFloat = 0.25
    num_gpus: NonNegativeFloat | None = None  # None: one if its device is `cuda`
    resources: dict[str, PositiveFloat] = {}

    @property
    def span(self) -> range | None:
        return range(self.layers[0], self.layers[1] + 1) if self.layers else None


def _a_count_will_do(value: Any) -> Any:
    if type(value) is int and not 1 <= value <= MAX_STAGES:
        raise ValueError(f"a count of stages must be from 1 to {MAX_STAGES}, not {value}")
    return [{}] * value if type(value) is int else value


def _cover_each_layer_once(stages: list[StageConfig]) -> list[StageConfig]:
    spans = [stage.span for stage in stages if stage.span is not None]
    if 0 < len(spans) < len(stages):
        raise ValueError("give 'layers' for every stage, or for none")
    covered = 0
    for span in spans:
        if not span:
            raise ValueError(f"the layers [{span.start}, {span.stop - 1}] end before they begin")
        if gap := range(covered, span.start):
            raise ValueError(f"a gap at layers {name_layers(gap)}; stages go in order from layer 0")
        if overlap := range(span.start, min(covered, span.stop)):
            raise ValueError(f"an overlap at layers {name_layers(overlap)}")
        covered = span.stop
    return stages


Stages = Annotated[
    list[StageConfig],
    Field(max_length=MAX_STAGES),
    BeforeValidator(_a_count_will_do),
    AfterValidator(_cover_each_layer_once),
]
