"""Runs the tests' scenarios at full size, on a local cluster with a random Qwen2 and two adapters."""

import argparse
import asyncio
import sys
import tempfile
from functools import partial
from pathlib import Path

from cluster.local import exit_on_signals
from tests.checkpoints import save_adapter, save_decoder
from tests.scenarios.overload import overload
from tests.scenarios.promises import BrokenPromise, describe
from tests.scenarios.ramp import ramp
from tests.scenarios.rig import start_rig
from tests.scenarios.soak import soak

SCENARIOS = {"ramp": ramp, "overload": overload, "soak": soak}


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", choices=SCENARIOS)
    parser.add_argument("--workers", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="where to draw the ramp")
    arguments = parser.parse_args()
    exit_on_signals()
    with tempfile.TemporaryDirectory() as checkpoints:
        sys.exit(0 if run_scenarios(arguments, Path(checkpoints)) else 1)


def run_scenarios(arguments: argparse.Namespace, folder: Path) -> bool:
    """Return whether every promise was kept."""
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
