"""Whether one machine can hold a config. Ray would wait for ever for a node that has what is missing."""

import math
from collections.abc import Iterator

from ray._private.resource_and_label_spec import ResourceAndLabelSpec

from app.cli.config_file import ConfigFile
from app.cli.demands import Demand, Resources, demands
from app.errors import ConfigError

_REMEDIES = {
    "CPU": "Lower `num_cpus`, or have fewer replicas or `pipeline_stages`",
    "GPU": "Lower or remove `num_gpus` (a stage with `device: cuda` takes 1), or have fewer replicas",
    "memory": "Lower `memory`, or have fewer replicas",
}
_CUSTOM_REMEDY = "Remove it from the config, or deploy to a cluster that has it"


def local_resources() -> Resources:
    """What a Ray that is started here will offer."""
    spec = ResourceAndLabelSpec().resolve(is_head=True, node_ip_address="127.0.0.1")
    return dict(spec.to_resource_dict())


def check_capacity(file: ConfigFile, supply: Resources) -> list[str]:
    """Raises unless the replicas of the start fit together. Gives a warning for each that can never wake."""
    wanted = [pair for app, config in file.ours for pair in demands(app, config).items()]
    awake = [(name, demand, demand.replicas) for name, demand in wanted if demand.replicas]
    if problem := next(_shortages(awake, supply), None):
        raise ConfigError(f"The config needs {problem}.")
    return [
        f"Warning: '{name}' can never wake. With it, the config needs {problem}."
        for name, demand in wanted
        if not demand.replicas and (problem := next(_shortages([*awake, (name, demand, 1)], supply), None))
    ]


def _shortages(wanted: list[tuple[str, Demand, int]], supply: Resources) -> Iterator[str]:
    for resource in dict.fromkeys(resource for _, demand, _ in wanted for resource in demand.of_replica):
        shares = [
            (name, count, demand.of_replica[resource])
            for name, demand, count in wanted
            if demand.of_replica.get(resource)
        ]
        need = round(sum(count * share for _, count, share in shares), 4)  # Ray counts no finer
        if resource == "GPU":
            need = max(need, sum(count * _whole_cards(demand) for _, demand, count in wanted))
        if need > (have := supply.get(resource, 0)):
            parts = ", ".join(f"{name} {f'{n} x ' if n > 1 else ''}{share:g}" for name, n, share in shares)
            unit = {"CPU": "CPUs", "GPU": "GPUs", "memory": "bytes"}.get(resource, f"of '{resource}'")
            remedy = _REMEDIES.get(resource, _CUSTOM_REMEDY)
            yield f"{need:g} {unit} ({parts}), and this machine has {have:g}. {remedy}"
    for name, demand, _ in wanted:
        if demand.nodes > 1:
            yield (
                f"{demand.nodes} nodes for '{name}', and this machine is one. "
                "Remove `max_replicas_per_node` or `STRICT_SPREAD`, or deploy to a cluster"
            )


def _whole_cards(demand: Demand) -> int:
    """No two shares of over half a card fit the same one."""
    return sum(math.ceil(bundle["GPU"]) for bundle in demand.bundles if bundle.get("GPU", 0) > 0.5)
