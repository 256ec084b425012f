"""Steering hooks: the functions that edit a decoder's activations, each at one site of one layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch

from app.kernels.interface import Activations, BatchMetadata, Kernels
from app.sources.steering_files import Direction, Site

Hook: TypeAlias = Callable[[Activations, BatchMetadata], None]  # it may change the activations in place
Hooks: TypeAlias = Mapping[tuple[int, Site], Hook]  # by layer and site


@dataclass(frozen=True)
class SteeringHook:
    """A hook that applies every direction to each row, with that row's scale for it."""

    kernels: Kernels
    directions: Activations  # [num_directions, hidden], with zeros for those that belong to other sites
    project: bool

    def __call__(self, y: Activations, metadata: BatchMetadata) -> None:
        self.kernels.steer(y, self.directions, metadata, self.project)


def steering_hooks(directions: Sequence[Direction], kernels: Kernels, layers: range) -> Hooks:
    """Return a hook for each of these layers' sites at which any direction is not zero."""
    hooks: dict[tuple[int, Site], Hook] = {}
    for site in {site for direction in directions for site in direction.sites}:
        for layer in layers:
            vectors = np.stack([each.vectors[layer] * (site in each.sites) for each in directions])
            if vectors.any():
                packed = kernels.from_torch(torch.from_numpy(vectors).to(kernels.device))
                hooks[layer, site] = SteeringHook(kernels, packed, project=site != "residual")
    return hooks
