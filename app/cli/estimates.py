"""Prints how much memory a config's models need. It only warns, as they may be meant for other machines."""

from app.cli.config_file import ConfigFile
from app.cli.resources import deployment_requirements
from app.cli.terminal import format_table, print_line
from app.config import BackendConfig, GeneratorConfig
from app.errors import LoadError
from app.kernels.memory import device_memory_bytes
from app.models.memory import MemoryPlan, format_gb


def print_estimates(file: ConfigFile) -> None:
    rows, notes, total = [], [], 0
    for app, config in file.applications:
        for name, needs in deployment_requirements(app, config).items():
            if not isinstance(model := config.models.get(name), BackendConfig) or not model.source:
                continue
            try:
                plan = MemoryPlan.read(model, {}, needs.stage_gpus(model))
            except LoadError as error:
                notes.append(f"The memory of '{name}' is unknown. {error.message}")
                continue
            rows.append([name, _weights(plan), _kv_cache(plan)])
            if refusal := plan.refusal():
                notes.append(f"Warning: '{name}' cannot be served on this machine. {refusal}")
            elif needs.replicas:
                total += plan.host_bytes
    if total > (memory := device_memory_bytes("cpu")):
        notes.append(
            f"Warning: the models that start together need at least {format_gb(total)}, "
            f"and this machine has {format_gb(memory)}."
        )
    if rows:
        print(format_table([["MODEL", "WEIGHTS, AT LEAST", "KV CACHE OF 1,000 TOKENS"], *rows]))
    for note in notes:
        print_line(note)


def _weights(plan: MemoryPlan) -> str:
    return " + ".join(
        format_gb(plan.stage_bytes(stage)) + " on a GPU" * plan.on_gpu(stage) for stage in plan.gpus
    )


def _kv_cache(plan: MemoryPlan) -> str:
    if not isinstance(config := plan.config, GeneratorConfig):
        return "-"
    nbytes = sum(each.kv_bytes_per_token(config, plan.on_gpu(0)) for each in (plan.model, plan.draft) if each)
    return format_gb(1000 * nbytes) if nbytes else "unknown"
