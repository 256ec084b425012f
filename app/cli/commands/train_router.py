"""`roundhouse train-router`: trains a router on labelled examples."""

import argparse
import math
from pathlib import Path

from app.cli.arguments import between
from app.errors import ConfigError

EPOCHS = 2
LEARNING_RATE = 1e-4


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("examples", type=Path, metavar="EXAMPLES", help="CSV, TSV or JSON Lines, with `text` and `label`")
    add("--source", required=True, metavar="MODEL", help="an encoder: a hub id or a folder")
    add("--out", required=True, type=Path, metavar="DIR", help="a new folder, or a router's to replace")
    add("--fine-tune", action="store_true", help="train the encoder too, not only a head")
    add("--epochs", type=between(1, math.inf, int), help=f"of --fine-tune (default: {EPOCHS})")
    add("--learning-rate", type=between(1e-9, 1), help=f"of --fine-tune (default: {LEARNING_RATE})")
    add(
        "--give-up",
        type=between(0, 100),
        default=0.25,
        metavar="PERCENT",
        help="how many of the right decisions the threshold may reject (default: %(default)s)",
    )
    add("--revision", help="of a source on the hub")
    add("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto")
    add("--trust-remote-code", action="store_true", help="run code that comes with the source")


def run(arguments: argparse.Namespace) -> None:
    """Train a router on your examples, into a folder that `source` serves."""
    from app.config import RouterConfig
    from app.encoders.router.examples import conflict_warnings, read_examples

    if not arguments.source:
        raise ConfigError("--source is empty. Give it a hub id or a folder.")
    if not arguments.fine_tune and (arguments.epochs or arguments.learning_rate):
        raise ConfigError("--epochs and --learning-rate need --fine-tune.")
    examples = read_examples(arguments.examples)
    for warning in conflict_warnings(examples):
        print(warning)
    source = RouterConfig(
        source=arguments.source,
        revision=arguments.revision,
        device=arguments.device,
        trust_remote_code=arguments.trust_remote_code,
    )

    from app.encoders.training.fine_tuning import FineTuningArgs
    from app.encoders.training.trainer import train_router

    schedule = FineTuningArgs(arguments.epochs or EPOCHS, arguments.learning_rate or LEARNING_RATE)
    tuning = schedule if arguments.fine_tune else None
    report = train_router(examples, source, arguments.out, arguments.give_up / 100, tuning)
    print(f"{report}\nServe it with `kind: router` and `source: {arguments.out.absolute()}`.")
