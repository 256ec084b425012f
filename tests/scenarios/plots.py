"""The course of a ramp, as a picture."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tests.load import Outcome, having

_INK, _REFUSED = "#1f6f8b", "#c8553d"


def plot_ramp(samples: list[tuple[float, tuple[int, int]]], outcomes: list[Outcome], path: Path) -> None:
    """`samples` has the clients and the replicas at each time."""
    began = samples[0][0]
    times = [at - began for at, _ in samples]
    figure = Figure(figsize=(9, 6), layout="constrained")
    *counts, latencies = figure.subplots(3, sharex=True, height_ratios=(1, 1, 2))
    for index, (axes, label) in enumerate(zip(counts, ("Clients", "Replicas"), strict=True)):
        axes.step(times, [sample[index] for _, sample in samples], where="post", color=_INK)
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.set(ylabel=label, ylim=(0, None))
    for status, marker, colour, label in ((200, ".", _INK, "answered"), (429, "|", _REFUSED, "429")):
        shown = having(outcomes, status)
        points = [each.sent - began for each in shown], [each.seconds for each in shown]
        latencies.scatter(*points, s=18, marker=marker, color=colour, label=f"{label} ({len(shown)})")
    latencies.set(xlabel="Seconds", ylabel="Latency of a whole request, s")
    latencies.legend(loc="upper right", frameon=False)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.align_ylabels()
    figure.savefig(path, dpi=110)
