"""Combines the replicas' reports with Serve's status into a `ModelState` for each model."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from app.controller.cluster import DeploymentStatus, model_of
from app.messages import AdapterState, ModelInfo
from app.metrics import FAMILIES, Meter
from app.registry.state import ModelState, Phase

SILENCE_S = 8.0  # after which a replica that has not reported counts as gone
_COUNTERS = {family for family, (kind, _) in FAMILIES.items() if kind == "counter"}


@dataclass(frozen=True)
class ReplicaReport:
    """What a model's replica tells the controller about itself."""

    info: ModelInfo | None = None  # once it has loaded
    load_seconds: float | None = None
    error: str | None = None  # why it failed to load
    stats: dict[str, int] = field(default_factory=dict)
    adapters: dict[str, AdapterState] = field(default_factory=dict)  # by digest
    missing_layers: tuple[str, ...] = ()  # of the stages that a pipeline still waits for
    power_percent: int | None = None  # of a loaded generator
    fits_twice: bool = True  # whether its node has the memory for another replica like it
    is_last: bool = False  # whether it is about to exit


class _Received(NamedTuple):
    deployment: str
    report: ReplicaReport
    time: float


class ReportTracker:
    """Keeps each replica's latest report, and adds the counters in it to the metrics."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._reports: dict[str, _Received] = {}  # by replica
        self._errors: dict[str, str] = {}  # by deployment, from replicas that failed to load
        self._loaded: dict[str, ReplicaReport] = {}  # by deployment. It is kept when that scales to zero
        self._limits: dict[str, tuple[int, float]] = {}  # by model, for when it has no deployment

    def add(self, deployment: str, replica: str, report: ReplicaReport) -> None:
        counted = self._reports[replica].report.stats if replica in self._reports else {}
        for stat in report.stats.keys() & _COUNTERS:
            self._meter.add(
                stat, max(0, report.stats[stat] - counted.get(stat, 0)), model=model_of(deployment)
            )
        self._reports[replica] = _Received(deployment, report, time.monotonic())
        if report.error:
            self._errors[deployment] = report.error
        elif report.info:
            self._loaded[deployment] = report
            self._errors.pop(deployment, None)

    def forget(self, deployment: str) -> None:
        """Forget how a deployment's replicas have loaded, as its name may be used again."""
        self._errors.pop(deployment, None)
        self._loaded.pop(deployment, None)

    def of(self, deployment: str | None) -> dict[str, ReplicaReport]:
        """Return the reports of a deployment's living replicas, by their id."""
        oldest = time.monotonic() - SILENCE_S
        return {
            replica: each.report
            for replica, each in self._reports.items()
            if each.deployment == deployment and each.time > oldest and not each.report.is_last
        }

    def deployments(self) -> set[str]:
        """Return the deployments that have a replica, or had one a moment ago."""
        return {each.deployment for each in self._reports.values()}

    def replica_ids(self, statuses: Mapping[str, DeploymentStatus]) -> dict[str, set[str]]:
        """Return the replicas that may have calls, by model.

        Serve no longer lists a deployment that was deleted, but its replicas report until they have drained.
        """
        listed = {replica: name for name, each in statuses.items() for replica in each.replicas}
        oldest = time.monotonic() - SILENCE_S
        self._reports = {key: r for key, r in self._reports.items() if key in listed or r.time > oldest}
        draining = {
            replica: each.deployment
            for replica, each in self._reports.items()
            if each.deployment not in statuses and not each.report.is_last
        }
        found: dict[str, set[str]] = {}
        for replica, deployment in (listed | draining).items():
            found.setdefault(model_of(deployment), set()).add(replica)
        return found

    def state(self, model: str, deployment: str | None, status: DeploymentStatus | None) -> ModelState:
        """Return the state of a model that `deployment` serves. Serve may not list that yet."""
        if deployment is None or status is None:
            return ModelState("loading", 0, *self._limits.get(model, (1, math.inf)))
        self._limits[model] = status.max_ongoing, status.max_queued
        if not status.target_replicas:
            self._errors.pop(deployment, None)  # or it would fail the request that wakes it for another try
        error, running = self._errors.get(deployment) or status.failure, status.running
        phase: Phase = "ready" if running else "failed" if error else "loading"
        if not (running or status.target_replicas or status.failure):
            phase = "sleeping"
        own = {key: self._reports[key].report for key in status.replicas if key in self._reports}
        reports = [report for replica, report in own.items() if replica in running]
        stats: Counter[str] = Counter()
        for report in reports:
            stats.update(report.stats)
        loaded = self._loaded.get(deployment, ReplicaReport())
        missing = (report.missing_layers for report in own.values() if report.missing_layers)
        return ModelState(
            phase,
            len(running),
            *self._limits[model],
            info=loaded.info,
            load_seconds=loaded.load_seconds,
            error=error,
            scales_to_zero=status.scales_to_zero,
            missing_layers=next(missing, ()) if phase == "loading" else (),
            stats=dict(stats),
            adapters={digest: state for report in reports for digest, state in report.adapters.items()},
            deployment=deployment,
        )
