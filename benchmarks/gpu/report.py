"""A run's results: a list that grows as they come, JSON, and Markdown tables for the manual."""

import json
import platform
import time
from collections import defaultdict
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.results import Check, Figure, Result
from benchmarks.gpu.setting import Setting

LIBRARIES = ("torch", "transformers", "peft", "sentence-transformers")


class Report:
    def __init__(self, setting: Setting, seed: int, out: Path | None, table: Path | None) -> None:
        self.failures: list[str] = []
        self._out, self._table, self._began = out, table, time.monotonic()
        self._on_gpu = setting.on_gpu
        self._rows: list[dict[str, Any]] = []
        libraries = (*LIBRARIES, "triton") if setting.runtime == "triton" else LIBRARIES
        self._about = setting.placement | {
            "hardware": torch.cuda.get_device_name() if setting.on_gpu else platform.machine(),
            "seed": seed,
            "versions": {library: version(library) for library in libraries},
        }
        print("{hardware} ({device}), {dtype}, seed {seed}".format(**self._about))
        print(", ".join(map(" ".join, self._about["versions"].items())))
        if not setting.on_gpu:
            print("This is a rehearsal on the CPU: its timings mean nothing, and no target is judged.")
        self._save()

    def begin(self, shape: str) -> None:
        self._shape = shape
        print(f"\n{shape:66}{'measured':32}wanted", flush=True)

    def add(self, result: Result) -> None:
        row = {"shape": self._shape} | asdict(result)
        if isinstance(result, Check):
            cells = _text(result.measured), result.wanted, "ok" if result.passed else "FAILED"
            if not result.passed:
                self.failures.append(f"{self._shape}, {result.name}: {cells[0]}")
        else:
            met = result.median >= result.target if result.target and self._on_gpu else None
            wanted = f">= {result.target:g}" if result.target else ""
            cells = _spread(result), wanted, {True: "met", False: "missed", None: ""}[met]
            row |= {"median": result.median, "met": met}
        print("  {:63} {:31} {:11} {}".format(result.name, *cells).rstrip(), flush=True)
        self._rows.append(row)
        self._save()

    def end(self) -> None:
        print(f"\n{self._markdown()}")
        checks, minutes = sum("passed" in row for row in self._rows), (time.monotonic() - self._began) / 60
        print(f"{checks - len(self.failures)} of {checks} checks passed, in {minutes:.1f} minutes.")
        for failure in self.failures:
            print(f"FAILED: {failure}")
        self._save(finished=True)

    def _save(self, finished: bool = False) -> None:
        """After every result, so that a run that is cut short leaves what it had found."""
        if self._out:
            outcome = {"passed": finished and not self.failures, "results": self._rows}
            self._out.write_text(json.dumps(self._about | outcome, indent=2) + "\n")
        if self._table:
            self._table.write_text(self._markdown())

    def _markdown(self) -> str:
        """Return the method, and for each engine a table of medians with a row for each shape."""
        tables = defaultdict[str, dict[str, dict[str, str]]](dict)
        for row in self._rows:
            if row.get("column"):
                engine = row["name"].partition(":")[0]
                tables[engine].setdefault(row["shape"], {})[row["column"]] = _text(row["median"])
        versions = ", ".join(map(" ".join, self._about["versions"].items()))
        lines = [f"Medians of `python -m benchmarks gpu` on {self._about['hardware']}, with {versions}."]
        lines += [] if self._on_gpu else ["This was a rehearsal on the CPU, so they mean nothing."]
        lines += [f"{len(self.failures)} checks failed."] if self.failures else []
        for engine, shapes in tables.items():
            columns = list(dict.fromkeys(column for cells in shapes.values() for column in cells))
            rows = [[engine.capitalize(), *columns], ["---"] * (1 + len(columns))]
            rows += [[shape, *(cells.get(each, "") for each in columns)] for shape, cells in shapes.items()]
            lines += ["", *(f"| {' | '.join(row)} |" for row in rows)]
        return "\n".join(lines) + "\n"


def _spread(figure: Figure) -> str:
    low, high = _text(min(figure.runs)), _text(max(figure.runs))
    return f"{_text(figure.median)} ({low} to {high}, {len(figure.runs)} runs)" if figure.runs[1:] else low


def _text(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
