"""What replicas say of themselves, joined with what Serve knows of them, into a state for each model."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from app.deployments.controller import Deployment
from app.gateway.backend import ModelState, Phase
from app.messages import AdapterState, ModelInfo
from app.metrics import FAMILIES, Meter
from app.registry.catalog import Catalog

_COUNTERS = {family for family, (kind, _) in FAMILIES.items() if kind == "counter"}


@dataclass(frozen=True)
class Report:
    load: int | None  # the order that it has last heard; see `Catalog.wanted_load`
    phase: Phase
    info: ModelInfo | None = None
    load_seconds: float | None = None
    error: str | None = None
    stats: dict[str, int] = field(default_factory=dict)
    adapters: dict[str, AdapterState] = field(default_factory=dict)  # by digest
    missing_layers: tuple[str, ...] = ()  # of the stages that a split model still waits for


class Reports:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.errors: dict[str, str] = {}  # of replicas that did not live to report
        self._reports: defaultdict[str, dict[str, Report]] = defaultdict(dict)  # by deployment and replica
        self._latest: dict[str, Report] = {}  # outlives a model that goes to sleep

    def add(self, deployment: str, replica: str, report: Report) -> None:
        before = self._reports[deployment].get(replica)
        counted = before.stats if before else {}
        for stat in report.stats.keys() & _COUNTERS:  # a model that is loaded again counts from 0
            self._meter.add(stat, max(0, report.stats[stat] - counted.get(stat, 0)), model=deployment)
        self._reports[deployment][replica] = report
        if report.phase == "ready":
            self._latest[deployment] = report
            self.errors.pop(deployment, None)

    def of(self, deployment: str) -> list[Report]:
        return list(self._reports[deployment].values())

    def states(self, deployments: Mapping[str, Deployment], catalog: Catalog) -> dict[str, ModelState]:
        return {
            name: self._state(name, each, catalog.wanted_load(name)) for name, each in deployments.items()
        }

    def _state(self, name: str, deployment: Deployment, wanted: int | None) -> ModelState:
        self._reports[name] = {key: r for key, r in self._reports[name].items() if key in deployment.replicas}
        reports = [report for key, report in self._reports[name].items() if key in deployment.running]
        unready = sum(report.phase != "ready" or report.load != wanted for report in reports)
        ready = len(deployment.running) - unready  # after our restart, one may not have reported yet
        if not deployment.wanted_replicas:
            self.errors.pop(name, None)  # or it would fail the request that wakes the model for another try
        errors = [report.error for report in reports if report.error and report.load == wanted]
        error = next(iter(errors), None) or self.errors.get(name) or deployment.failure

        phase: Phase = "ready" if ready else "failed" if error else "loading"
        if wanted is None:
            phase = "unloaded" if all(report.phase == "unloaded" for report in reports) else "unloading"
        elif not deployment.running and not deployment.wanted_replicas and not deployment.failure:
            phase = "sleeping"

        latest = self._latest.get(name)
        latest = latest if latest and latest.load == wanted else None
        loading = (report.missing_layers for report in self._reports[name].values() if report.missing_layers)
        stats: Counter[str] = Counter()
        for report in reports:
            stats.update(report.stats)
        return ModelState(
            phase=phase,
            replicas=ready,
            max_ongoing=deployment.max_ongoing,
            max_queued=deployment.max_queued,
            info=latest.info if latest else None,
            load_seconds=latest.load_seconds if latest else None,
            error=error,
            may_sleep=deployment.may_sleep,
            missing_layers=next(loading, ()) if phase == "loading" else (),
            stats=dict(stats),
            adapters={digest: state for report in reports for digest, state in report.adapters.items()},
        )
