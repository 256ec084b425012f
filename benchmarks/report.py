"""Figures as text and as a plot."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.versus_peer import Results
from benchmarks.workloads import Figures


def _median(repeats: list[Figures], name: str) -> float:
    return statistics.median(figures[name] for figures in repeats)


def _number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(title: str, results: Results) -> str:
    """Median and range for each contender and, if there are two, the first's median over the second's."""
    sides = list(results.values())
    lines = [f"\n{title}", f"  {'':26}" + "".join(f"{name:26}" for name in results)]
    for name in (name for name in sides[0][0] if name in sides[-1][0]):
        line = f"  {name:26}"
        for repeats in sides:
            values = [figures[name] for figures in repeats]
            middle, least, most = map(_number, (statistics.median(values), min(values), max(values)))
            line += f"{middle} ({least} to {most})".ljust(26)
        if len(sides) == 2:
            line += f"ratio {_median(sides[0], name) / _median(sides[1], name):.2f}"
        lines.append(line)
    return "\n".join(line.rstrip() for line in lines)


def plot(rows: dict[str, Results], path: Path) -> None:
    """Throughput in each row, as a multiple of the peer's median."""
    figure = Figure(figsize=(9, 1.2 + 0.5 * len(rows)), layout="constrained")
    axes = figure.add_subplot()
    for place, results in enumerate(rows.values()):
        *_, peer = results.values()
        unit = next(iter(peer[0]))
        scale = _median(peer, unit)
        for (name, repeats), shift, colour in zip(
            results.items(), (-0.2, 0.2), ("#1f6f8b", "#b8b8b8"), strict=False
        ):
            low, *_, high = sorted(figures[unit] / scale for figures in repeats * 2)
            middle, label = _median(repeats, unit), None if place else name
            spread = [[middle / scale - low], [high - middle / scale]]
            axes.barh(place + shift, middle / scale, 0.38, xerr=spread, color=colour, label=label)
            axes.text(high + 0.04, place + shift, f"{_number(middle)} {unit}", va="center", fontsize=8)
    axes.set_yticks(range(len(rows)), list(rows), fontsize=9)
    axes.set_xlabel("Throughput, as a multiple of the peer's (median and range)")
    axes.invert_yaxis()
    axes.margins(x=0.15, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
