"""Combines the replicas' reports with Serve's status into a `ModelState` for each model."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from app.deployments.controller import DeploymentStatus
from app.messages import AdapterState, ModelInfo
from app.metrics import FAMILIES, Meter
from app.registry.catalog import Catalog
from app.registry.state import ModelState, Phase

_COUNTERS = {family for family, (kind, _) in FAMILIES.items() if kind == "counter"}


@dataclass(frozen=True)
class ReplicaReport:
    """What a model's replica tells the registry about itself."""

    load_id: int | None  # the load that it serves or is switching to; see `Catalog.desired_load_id`
    phase: Phase
    info: ModelInfo | None = None
    load_seconds: float | None = None
    error: str | None = None
    stats: dict[str, int] = field(default_factory=dict)
    adapters: dict[str, AdapterState] = field(default_factory=dict)  # by digest
    missing_layers: tuple[str, ...] = ()  # of the stages that a pipeline still waits for
    serves_while_loading: bool = False
    power_percent: int | None = None  # of a loaded generator

    def is_ready(self, desired: int | None) -> bool:
        return self.phase == "ready" and self.load_id == desired


@dataclass(frozen=True)
class ReportReply:
    """The registry's answer to a replica's report."""

    load_id: int | None  # the load that the replica should serve
    is_served: bool  # whether any replica serves that load
    power_percent: int | None  # of a generator


class ReportTracker:
    """Keeps each replica's latest report, and adds the counters in it to the metrics."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.errors: dict[str, str] = {}  # by deployment, from replicas whose constructor failed
        self._reports: defaultdict[str, dict[str, ReplicaReport]] = defaultdict(
            dict
        )  # by deployment and replica
        self._latest: dict[str, ReplicaReport] = {}  # the last ready one, kept when a model scales to zero

    def add(self, deployment: str, replica: str, report: ReplicaReport) -> None:
        previous = self._reports[deployment].get(replica)
        counted = previous.stats if previous else {}
        for stat in report.stats.keys() & _COUNTERS:  # a model that is loaded again counts from 0
            self._meter.add(stat, max(0, report.stats[stat] - counted.get(stat, 0)), model=deployment)
        self._reports[deployment][replica] = report
        if report.phase == "ready":
            self._latest[deployment] = report
            self.errors.pop(deployment, None)

    def of(self, deployment: str) -> list[ReplicaReport]:
        return list(self._reports.get(deployment, {}).values())

    def states(self, deployments: Mapping[str, DeploymentStatus], catalog: Catalog) -> dict[str, ModelState]:
        return {
            name: self._state(name, each, catalog.desired_load_id(name)) for name, each in deployments.items()
        }

    def _state(self, name: str, deployment: DeploymentStatus, desired: int | None) -> ModelState:
        self._reports[name] = {key: r for key, r in self._reports[name].items() if key in deployment.replicas}
        reports = [report for key, report in self._reports[name].items() if key in deployment.running]
        unready = [report for report in reports if not report.is_ready(desired)]
        swapping = sum(report.serves_while_loading and desired is not None for report in unready)
        ready = len(deployment.running) - len(unready)  # after our restart, one may not have reported yet
        if not deployment.target_replicas:
            self.errors.pop(name, None)  # or it would fail the request that wakes the model for another try
        errors = [report.error for report in reports if report.error and report.load_id == desired]
        error = next(iter(errors), None) or self.errors.get(name) or deployment.failure

        phase: Phase = "ready" if ready else "failed" if error else "loading"
        if desired is None:
            phase = "unloaded" if all(report.phase == "unloaded" for report in reports) else "unloading"
        elif not deployment.running and not deployment.target_replicas and not deployment.failure:
            phase = "sleeping"

        latest = self._latest.get(name)
        latest = latest if latest and (latest.load_id == desired or swapping) else None
        loading = (report.missing_layers for report in self._reports[name].values() if report.missing_layers)
        stats: Counter[str] = Counter()
        for report in reports:
            stats.update(report.stats)
        return ModelState(
            phase=phase,
            replicas=ready + swapping,
            max_ongoing=deployment.max_ongoing,
            max_queued=deployment.max_queued,
            info=latest.info if latest else None,
            load_seconds=latest.load_seconds if latest else None,
            error=error,
            scales_to_zero=deployment.scales_to_zero,
            replica_ids=frozenset(deployment.replicas),
            missing_layers=next(loading, ()) if phase == "loading" else (),
            stats=dict(stats),
            adapters={digest: state for report in reports for digest, state in report.adapters.items()},
        )
