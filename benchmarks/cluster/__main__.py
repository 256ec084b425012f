"""Runs scenarios at full size, on one local cluster that serves a small random Qwen2 with two adapters."""

import argparse
import asyncio
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.cluster.kills import kills
from benchmarks.cluster.overload import overload
from benchmarks.cluster.promises import BrokenPromise, describe
from benchmarks.cluster.ramp import ramp
from benchmarks.cluster.rig import start_rig
from benchmarks.cluster.soak import soak
from cluster.local import exit_on_signals
from tests.checkpoints import save_adapter, save_decoder

SCENARIOS = {"ramp": ramp, "overload": overload, "kills": kills, "soak": soak}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("names", nargs="+", choices=SCENARIOS)
    parser.add_argument("--workers", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="where to draw the ramp")
    return parser.parse_args()


def main(arguments: argparse.Namespace, folder: Path) -> bool:
    """Whether every promise was kept."""
    scenarios, kept = SCENARIOS | {"ramp": partial(ramp, plot=arguments.plot)}, True
    base = save_decoder(folder / "base", "qwen2", max_position_embeddings=32768)
    adapters = [str(save_adapter(folder / f"adapter{seed}", base, seed=seed)) for seed in (1, 2)]
    with start_rig(str(base), adapters, arguments.workers) as rig:
        for name in arguments.names:
            print(f"\n{name}", flush=True)
            try:
                print(describe(asyncio.run(scenarios[name](rig))), flush=True)
            except BrokenPromise as broken:
                print(broken, flush=True)
                kept = False
    return kept


if __name__ == "__main__":
    exit_on_signals()
    with tempfile.TemporaryDirectory() as checkpoints:
        sys.exit(0 if main(parse_arguments(), Path(checkpoints)) else 1)
