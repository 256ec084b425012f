"""The requests, errors and latency of each side of a canary."""

import asyncio
from itertools import pairwise

import numpy as np
import pytest

from app.errors import ContextLengthExceeded, ModelFault, Overloaded, RemoteError
from app.metrics import Meter, summarize, to_prometheus
from app.registry.alias_figures import AliasFigures

SPLIT = {"prod": {"a": 90.0, "b": 10.0}}


def observed(*latencies):
    meter = Meter()
    for seconds in latencies:
        meter.observe("alias_request_seconds", seconds, alias="prod", target="a")
    return meter


def test_the_percentile_is_near_the_true_one_and_never_above_the_slowest_request():
    random = np.random.default_rng(0)
    for count in random.integers(1, 80, 100):
        latencies = (0.05 + random.lognormal(random.uniform(-3, 4), random.uniform(0, 0.7), count)).tolist()
        meter = Meter()
        for start, end in pairwise((0, count // 2, count)):  # two ingress replicas
            meter.merge(observed(*latencies[start:end]).samples)
        mean, p95 = summarize(meter.samples, 0.95)
        true = np.quantile(latencies, 0.95, method="inverted_cdf")
        assert mean == pytest.approx(np.mean(latencies))
        assert true / 1.5 <= p95 <= min(1.5 * true, max(latencies))
    assert [summarize(observed(seconds).samples, 0.95) for seconds in (11, 5000)] == [(11, 11), (5000, 5000)]
    assert b"_max" not in to_prometheus(meter.samples)


@pytest.mark.parametrize(
    ("error", "errors"),
    [
        (ContextLengthExceeded("Too long."), 0),
        (RemoteError("Too long.", status=400), 0),
        (RemoteError("Our key is wrong.", status=401), 1),
        (Overloaded("Full."), 1),
        (ModelFault("NaN."), 1),
    ],
)
def test_only_a_targets_own_fault_is_its_error(admin, error, errors):
    admin.put("/v1/aliases/prod", json={"targets": {"chat": 1}})
    admin.backend.failures["chat"] = error
    admin.post("/v1/completions", json={"model": "prod", "prompt": "Hi"})
    [target] = admin.get("/v1/aliases").json()["data"][0]["targets"]
    assert (target["requests"], target["errors"]) == (1, errors)


@pytest.mark.parametrize(
    ("aliases", "is_kept"),
    [(SPLIT, True), ({"prod": {"b": 1, "a": 9}}, True), ({"prod": {"a": 50, "b": 50}}, False), ({}, False)],
)
def test_figures_last_as_long_as_the_split_with_or_without_a_restart(tmp_path, aliases, is_kept):
    meter, restarted, samples = Meter(), Meter(), observed(0.3, 11).samples
    figures = AliasFigures(meter, tmp_path, SPLIT)
    meter.merge(samples)
    asyncio.run(figures.save())

    figures.follow(aliases)
    AliasFigures(restarted, tmp_path, aliases)
    assert meter.samples == restarted.samples == (samples if is_kept else {})


def test_a_damaged_file_of_figures_stops_nothing(tmp_path):
    (tmp_path / "alias_figures.json").write_text('[{"prod": ')
    AliasFigures(meter := Meter(), tmp_path, SPLIT)
    assert meter.samples == {}
