"""Counts as plain numbers. prometheus_client's own metrics cannot be sent, added up or saved."""

import math
from collections.abc import Mapping

from app.metrics.families import FAMILIES

Labels = tuple[tuple[str, str], ...]
SampleKey = tuple[str, Labels, str, float]  # family, labels, suffix, and a bucket's bound or else 0
MetricSamples = Mapping[SampleKey, float]

_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, math.inf)
# An alias's latencies need finer buckets, because its targets may differ only slightly.
_FINE_BUCKETS_S = (
    0.005,
    *(float(f"{step}e{power}") for power in range(-2, 3) for step in (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8)),
    math.inf,
)
MAX_SUFFIX = "_max"  # a histogram's largest value, which is kept for `summarize` and is not exported


class Meter:
    """Accumulates counters, gauges and histograms as plain numbers, which can be sent to another process."""

    def __init__(self) -> None:
        self.samples: dict[SampleKey, float] = {}

    def add(self, family: str, amount: float = 1, **labels: str) -> None:
        suffix = "_total" if FAMILIES[family][0] == "counter" else ""
        self.merge({(family, tuple(labels.items()), suffix, 0): amount})

    def observe(self, family: str, seconds: float, **labels: str) -> None:
        bounds = _FINE_BUCKETS_S if family == "alias_request_seconds" else _BUCKETS_S
        parts = {("_bucket", bound): float(seconds <= bound) for bound in bounds}
        parts |= {("_count", 0): 1, ("_sum", 0): seconds, (MAX_SUFFIX, 0): seconds}
        self.merge({(family, tuple(labels.items()), *part): amount for part, amount in parts.items()})

    def merge(self, samples: MetricSamples) -> None:
        for key, amount in samples.items():
            known = self.samples.get(key, 0)
            self.samples[key] = max(known, amount) if key[2] == MAX_SUFFIX else known + amount

    def forget(self, label: str, value: str) -> None:
        """Drop the samples that have a label's value."""
        self.samples = {key: amount for key, amount in self.samples.items() if (label, value) not in key[1]}

    def flush(self) -> MetricSamples:
        """Return the samples since the last call, and start again from zero."""
        flushed, self.samples = self.samples, {}
        return flushed


def select(samples: MetricSamples, family: str, **labels: str) -> MetricSamples:
    """Return the samples of a family that have these labels."""
    wanted = set(labels.items())
    return {key: value for key, value in samples.items() if key[0] == family and wanted <= set(key[1])}


def summarize(histogram: MetricSamples, quantile: float) -> tuple[float, float] | tuple[None, None]:
    """Return one histogram's mean, and a quantile estimated from its buckets and its largest value."""
    parts = {(suffix, bound): value for (_, _, suffix, bound), value in histogram.items()}
    if not (count := parts.get(("_count", 0))):
        return None, None
    rank, lower, below = math.ceil(quantile * count), 0.0, 0.0
    for bound in sorted(bound for suffix, bound in parts if suffix == "_bucket"):
        if (within := parts["_bucket", bound]) >= rank:
            break
        lower, below = bound, within
    upper = min(bound, parts[MAX_SUFFIX, 0])
    return parts["_sum", 0] / count, upper - (upper - lower) * (within - rank) / (within - below)
