"""The Prometheus metrics. Each ingress replica sends its samples to the registry, which adds them up."""

from app.metrics.exposition import to_prometheus
from app.metrics.families import FAMILIES
from app.metrics.meter import Labels, Meter, MetricSamples, SampleKey, select, summarize

__all__ = [
    "FAMILIES",
    "Labels",
    "Meter",
    "MetricSamples",
    "SampleKey",
    "select",
    "summarize",
    "to_prometheus",
]
