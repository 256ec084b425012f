"""The Prometheus metrics. Each ingress replica sends its samples to the registry, which adds them up."""

import math
from collections.abc import Mapping
from itertools import groupby

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

Labels = tuple[tuple[str, str], ...]
SampleKey = tuple[str, Labels, str, float]  # family, labels, suffix, and a bucket's bound or else 0
MetricSamples = Mapping[SampleKey, float]

FAMILIES = {
    "requests": ("counter", "Requests that reached a model, by outcome."),
    "routes": ("counter", "Routing decisions."),
    "alias_requests": ("counter", "Requests that an alias gave to a target since its split changed."),
    "prompt_tokens": ("counter", "Tokens of prompts."),
    "cached_tokens": ("counter", "Tokens of prompts whose KV was reused."),
    "generated_tokens": ("counter", "Tokens of answers."),
    "failovers": ("counter", "Requests that were sent again because their replica was lost."),
    "adapter_loads": ("counter", "Adapters read into memory."),
    "adapter_evictions": ("counter", "Adapters dropped to make room."),
    "preemptions": ("counter", "Sequences that had to give up their KV."),
    "disk_blocks_restored": ("counter", "KV blocks read from the disk cache."),
    "expert_hits": ("counter", "Uses of an expert's matrix that was in the expert cache."),
    "expert_misses": ("counter", "Uses of one that had to be read from disk."),
    "batches": ("counter", "Calls to an encoder."),
    "batched_requests": ("counter", "Requests in those calls."),
    "request_seconds": ("histogram", "From arrival until the end of a successful answer."),
    "alias_request_seconds": ("histogram", "The same, for each target of an alias."),
    "queue_wait_seconds": ("histogram", "From arrival until a replica began the work."),
    "time_to_first_token_seconds": ("histogram", "From arrival until the first token."),
    "time_per_token_seconds": ("histogram", "Each request's mean, after its first token."),
    "replicas": ("gauge", "Replicas that can answer."),
    "failed": ("gauge", "1 if the model failed to load."),
    "running_requests": ("gauge", "Requests that have a slot."),
    "queued_requests": ("gauge", "Requests that wait for one."),
    "batch_size": ("gauge", "Sequences in the batches of a generator's replicas."),
    "kv_blocks_used": ("gauge", "KV blocks that sequences hold."),
    "kv_blocks": ("gauge", "KV blocks in all."),
    "expert_bytes": ("gauge", "Memory that the expert cache holds."),
    "adapter_bytes": ("gauge", "Memory that adapters hold."),
}
_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, math.inf)
# The two sides of a canary may differ by less than one of those buckets.
_FINE_BUCKETS_S = (
    0.005,
    *(float(f"{step}e{power}") for power in range(-2, 3) for step in (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8)),
    math.inf,
)
_MAX = "_max"  # the suffix of a histogram's largest value, which Prometheus is not given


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
        parts |= {("_count", 0): 1, ("_sum", 0): seconds, (_MAX, 0): seconds}
        self.merge({(family, tuple(labels.items()), *part): amount for part, amount in parts.items()})

    def merge(self, samples: MetricSamples) -> None:
        for key, amount in samples.items():
            known = self.samples.get(key, 0)
            self.samples[key] = max(known, amount) if key[2] == _MAX else known + amount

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
    upper = min(bound, parts[_MAX, 0])
    return parts["_sum", 0] / count, upper - (upper - lower) * (within - rank) / (within - below)


class _SampleCollector(Collector):
    def __init__(self, samples: MetricSamples) -> None:
        self._samples = {key: value for key, value in samples.items() if key[2] != _MAX}

    def collect(self) -> list[Metric]:
        metrics = []
        for family, group in groupby(sorted(self._samples.items()), key=lambda sample: sample[0][0]):
            kind, description = FAMILIES[family]
            metrics.append(metric := Metric(f"roundhouse_{family}", description, kind))
            for (_, labels, suffix, bound), value in group:
                bucket = {"le": f"{bound:g}".replace("inf", "+Inf")} if bound else {}
                metric.add_sample(metric.name + suffix, dict(labels) | bucket, value)
        return metrics


def to_prometheus(samples: MetricSamples) -> bytes:
    """Render samples in Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_SampleCollector(samples))
    return generate_latest(registry)
