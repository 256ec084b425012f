"""What is counted, and how Prometheus is told. Every ingress replica's tallies add up in the registry."""

import math
from collections.abc import Mapping
from itertools import groupby

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from app.errors import RemoteError, RoundhouseError, http_status

Labels = tuple[tuple[str, str], ...]
Key = tuple[str, Labels, str, float]  # family, labels, suffix, and a bucket's bound or else 0
Tallies = Mapping[Key, float]

FAMILIES = {
    "requests": ("counter", "Requests that reached a model, by outcome."),
    "routes": ("counter", "Routing decisions."),
    "prompt_tokens": ("counter", "Tokens of prompts."),
    "cached_tokens": ("counter", "Tokens of prompts whose KV was reused."),
    "generated_tokens": ("counter", "Tokens of answers."),
    "failovers": ("counter", "Requests that were sent again because their replica was lost."),
    "adapter_loads": ("counter", "Adapters read into memory."),
    "adapter_evictions": ("counter", "Adapters dropped to make room."),
    "preemptions": ("counter", "Sequences that had to give up their KV."),
    "disk_blocks_restored": ("counter", "KV blocks read from the disk cache."),
    "batches": ("counter", "Calls to an encoder."),
    "batched_requests": ("counter", "Requests in those calls."),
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
    "adapter_bytes": ("gauge", "Memory that adapters hold."),
}
_BOUNDS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, math.inf)


def outcome_of(error: Exception) -> str:
    """Another server's codes are not ours to bound."""
    if isinstance(error, RemoteError):
        return "remote_error"
    return http_status(error)[1] if isinstance(error, RoundhouseError) else "internal_error"


class Meter:
    def __init__(self) -> None:
        self.tallies: dict[Key, float] = {}

    def add(self, family: str, amount: float = 1, **labels: str) -> None:
        suffix = "_total" if FAMILIES[family][0] == "counter" else ""
        self.merge({(family, tuple(labels.items()), suffix, 0): amount})

    def observe(self, family: str, seconds: float, **labels: str) -> None:
        parts = {("_bucket", bound): float(seconds <= bound) for bound in _BOUNDS_S}
        parts |= {("_count", 0): 1, ("_sum", 0): seconds}
        self.merge({(family, tuple(labels.items()), *part): amount for part, amount in parts.items()})

    def merge(self, tallies: Tallies) -> None:
        for key, amount in tallies.items():
            self.tallies[key] = self.tallies.get(key, 0) + amount

    def take(self) -> Tallies:
        """All since the last call."""
        taken, self.tallies = self.tallies, {}
        return taken


class _Exposition(Collector):
    def __init__(self, tallies: Tallies) -> None:
        self._tallies = tallies

    def collect(self) -> list[Metric]:
        metrics = []
        for family, samples in groupby(sorted(self._tallies.items()), key=lambda sample: sample[0][0]):
            kind, meaning = FAMILIES[family]
            metrics.append(metric := Metric(f"roundhouse_{family}", meaning, kind))
            for (_, labels, suffix, bound), value in samples:
                bucket = {"le": f"{bound:g}".replace("inf", "+Inf")} if bound else {}
                metric.add_sample(metric.name + suffix, dict(labels) | bucket, value)
        return metrics


def expose(tallies: Tallies) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Exposition(tallies))
    return generate_latest(registry)
