"""Renders samples in Prometheus's text format."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from prometheus_client import Metric, generate_latest

from app.metrics.families import FAMILIES
from app.metrics.meter import MAX_SUFFIX, MetricSamples


@dataclass
class _Collector:
    samples: MetricSamples

    def collect(self) -> Iterator[Metric]:
        exported = sorted(sample for sample in self.samples.items() if sample[0][2] != MAX_SUFFIX)
        for family, group in groupby(exported, key=lambda sample: sample[0][0]):
            kind, description = FAMILIES[family]
            metric = Metric(f"roundhouse_{family}", description, kind)
            for (_, labels, suffix, bound), value in group:
                bucket = {"le": f"{bound:g}".replace("inf", "+Inf")} if bound else {}
                metric.add_sample(metric.name + suffix, dict(labels) | bucket, value)
            yield metric


def to_prometheus(samples: MetricSamples) -> bytes:
    return generate_latest(_Collector(samples))
