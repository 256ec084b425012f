"""Figures as text."""

import statistics

from benchmarks.versus_peer import Results
from benchmarks.workloads import Figures


def _median(repeats: list[Figures], name: str) -> float:
    return statistics.median(figures[name] for figures in repeats)


def _number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _fastest_peer(results: Results) -> str:
    ours, *peers = results
    throughput = next(iter(results[ours][0]))
    return max(peers, key=lambda peer: _median(results[peer], throughput))


def table(title: str, results: Results) -> str:
    """Median and range for each contender and the first's median over that of the fastest of the others."""
    sides = list(results.values())
    lines = [f"\n{title}", f"  {'':26}" + "".join(f"{name:26}" for name in results)]
    for name in (name for name in sides[0][0] if all(name in side[0] for side in sides)):
        line = f"  {name:26}"
        for repeats in sides:
            values = [figures[name] for figures in repeats]
            middle, least, most = map(_number, (statistics.median(values), min(values), max(values)))
            line += f"{middle} ({least} to {most})".ljust(26)
        if len(sides) > 1:
            line += f"ratio {_median(sides[0], name) / _median(results[_fastest_peer(results)], name):.2f}"
        lines.append(line)
    return "\n".join(line.rstrip() for line in lines)
