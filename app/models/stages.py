"""Divides a model's layers among pipeline stages."""

from itertools import pairwise

from app.config.generator import StageConfig


def stage_layers(stages: list[StageConfig], num_layers: int) -> list[range]:
    """Return each stage's layers: those that the config gives, or else an even split."""
    bounds = [num_layers * index // len(stages) for index in range(len(stages) + 1)]
    return [stage.span or range(*even) for stage, even in zip(stages, pairwise(bounds), strict=True)]
