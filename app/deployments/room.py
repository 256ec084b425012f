"""Works out whether a cluster has room for a model's new version."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from app.config import BackendConfig
from app.config.spec import ModelSpec
from app.controller.cluster import Room
from app.deployments.binding import Resources, bundles_of, default_resources, initial_replicas
from app.errors import DependencyConflict, InvalidRequest

_PRECISION = 1e-4  # Ray's


@dataclass(frozen=True)
class Nodes:
    """The resources of each of a cluster's nodes."""

    total: list[Resources]
    free: list[Resources]

    def room_for(self, spec: ModelSpec, old: ModelSpec | None, old_replicas: int) -> Room:
        """Find room for a spec. Only a cluster of several nodes may be expected to grow."""
        # A deployment that only scales keeps what each of its replicas reserves.
        only_scales = old and old.replica_digest == spec.replica_digest and old.scaling != spec.scaling
        replicas, placed = _replicas(spec), spec if only_scales else self.sharing_cpus(spec)
        once_stopped = _sum([*self.free, *(_bundles(old) * old_replicas if old else [])])
        if len(self.total) == 1 and _count_placed(placed, [once_stopped], replicas) < replicas:
            needed = _sum(_bundles(spec) * replicas).items()
            amounts = ", ".join(f"{n:g} {name} ({once_stopped.get(name, 0):g} free)" for name, n in needed)
            is_booked = _count_placed(spec, self.total, replicas) == replicas  # by other models
            error = DependencyConflict if is_booked else InvalidRequest
            raise error(f"This machine has no room for {amounts}.", "deployment")
        fits_instead = _count_placed(spec, self.total, 1) and _count_placed(placed, [once_stopped], 1)
        return Room(_count_placed(placed, self.free, max(old_replicas, replicas)), bool(fits_instead))

    def sharing_cpus(self, spec: ModelSpec) -> ModelSpec:
        """Return a spec that reserves no CPUs, if the only node has enough of them but they are reserved.

        There, `num_cpus` decides no placement, and should not force a model to stop for its next version.
        """
        options, replicas = _options(spec), _replicas(spec)
        if (
            len(self.total) > 1
            or "placement_group_bundles" in options
            or _count_placed(spec, self.free, replicas) == replicas
            or _count_placed(spec, self.total, replicas) < replicas
        ):
            return spec
        config, cpus = spec.config, _bundles(spec)[0].get("CPU", 0)
        if isinstance(config, BackendConfig) and cpus > 1:
            config = config.model_copy(update={"threads": config.threads or int(cpus)})
        actor = (options["ray_actor_options"] or {}) | {"num_cpus": 0}
        return replace(spec, config=config, options=spec.options | {"ray_actor_options": actor})


def _options(spec: ModelSpec) -> dict[str, Any]:
    return default_resources(spec.config) | spec.options


def _bundles(spec: ModelSpec) -> list[Resources]:
    return bundles_of(_options(spec))


def _replicas(spec: ModelSpec) -> int:
    return max(1, initial_replicas(spec.options))


def _sum(resources: list[Resources]) -> Resources:
    total = Counter[str]()
    for each in resources:
        total.update(each)
    return dict(total)


def _count_placed(spec: ModelSpec, nodes: list[Resources], replicas: int) -> int:
    """Count how many replicas fit, if each bundle goes to the first node that has room for it."""
    nodes = [dict(node) for node in nodes]
    if per_node := spec.options.get("max_replicas_per_node"):
        nodes = [node | {"replica": per_node} for node in nodes]
    for placed in range(replicas):
        for bundle in _bundles(spec):
            needs = bundle | ({"replica": 1} if per_node else {})
            fitting = (n for n in nodes if all(n.get(key, 0) + _PRECISION > needs[key] for key in needs))
            if (node := next(fitting, None)) is None:
                return placed
            node.update({key: node.get(key, 0) - needs[key] for key in needs})
    return replicas
