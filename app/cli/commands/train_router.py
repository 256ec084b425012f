"""`roundhouse train-router`: trains a router on labelled examples."""

import argparse
import math
import sys
from pathlib import Path

from app.cli.arguments import between
from app.cli.terminal import escape_controls, print_note
from app.errors import ConfigError

EPOCHS = 2
LEARNING_RATE, LORA_LEARNING_RATE = 1e-4, 1e-3
LORA_RANK = 16
REGRESSION = 3  # an exit code: 1 means that training failed, and 2 is argparse's


def configure(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, between(1, math.inf, int)
    add(
        "examples",
        type=Path,
        nargs="+",
        metavar="EXAMPLES",
        help="CSV, TSV or JSON Lines, with `text` and `label`; a later file corrects an earlier one",
    )
    add("--source", required=True, metavar="MODEL", help="an encoder: a hub id or a folder")
    add("--out", required=True, type=Path, metavar="DIR", help="a new folder, or a router's to replace")
    add("--fine-tune", action="store_true", help="train the encoder too, not only a head")
    add("--epochs", type=positive, help=f"of --fine-tune (default: {EPOCHS})")
    add(
        "--learning-rate",
        type=between(1e-9, 1),
        help=f"of --fine-tune (default: {LEARNING_RATE}, or {LORA_LEARNING_RATE} with --lora)",
    )
    add(
        "--layers",
        type=positive,
        metavar="N",
        help="fine-tune the last N layers (default: as many as have 30 million weights)",
    )
    add(
        "--lora",
        type=between(1, 1024, int),
        nargs="?",
        const=LORA_RANK,
        metavar="RANK",
        help=f"fine-tune a LoRA, so that the folder is an adapter of --source (default rank: {LORA_RANK})",
    )
    add(
        "--bf16",
        action=argparse.BooleanOptionalAction,
        help="train in mixed precision (default: with --fine-tune, if the hardware has bfloat16)",
    )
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

    add = parser.add_argument_group("testing").add_argument
    add("--test", type=Path, metavar="FILE", help="examples to score the router on, which it does not learn")
    add(
        "--baseline",
        type=Path,
        metavar="DIR",
        help="a trained router to compare with (default: the one in --out)",
    )
    add(
        "--fail-on-regression",
        action="store_true",
        help=f"if the router is worse than the baseline, save nothing and exit with {REGRESSION}",
    )
    add(
        "--tolerance",
        type=between(0, 100),
        metavar="POINTS",
        help="how far in-scope accuracy and out-of-scope recall may fall; implies --fail-on-regression",
    )


def run(arguments: argparse.Namespace) -> None:
    """Train a router on your examples, into a folder that `source` serves."""
    from app.config import RouterConfig
    from app.encoders.training.example_files import read_example_files

    is_checked = arguments.fail_on_regression or arguments.tolerance is not None
    arguments.fine_tune |= bool(arguments.lora)
    _check_options(arguments, is_checked)
    files = read_example_files(arguments.examples, arguments.test)
    for note in files.notes:
        print(escape_controls(note))
    source = RouterConfig(
        source=arguments.source,
        revision=arguments.revision,
        device=arguments.device,
        trust_remote_code=arguments.trust_remote_code,
    )

    from app.encoders.training.fine_tuning import FineTuningArgs
    from app.encoders.training.trainer import EvaluationArgs, RegressionError, TrainingArgs, train_router

    rate = arguments.learning_rate or (LORA_LEARNING_RATE if arguments.lora else LEARNING_RATE)
    schedule = FineTuningArgs(arguments.epochs or EPOCHS, rate, arguments.layers, arguments.lora)
    args = TrainingArgs(arguments.give_up / 100, schedule if arguments.fine_tune else None, arguments.bf16)
    tolerance = (arguments.tolerance or 0) / 100 if is_checked else None
    baseline = _find_baseline(arguments, is_checked)
    test = EvaluationArgs(files.test, baseline, tolerance) if arguments.test else None
    if baseline and not test:
        print(f"The router in {baseline} will be replaced. To compare the two first, add --test FILE.")
    try:
        report = train_router(files.training, source, arguments.out, args, test)
    except RegressionError as error:
        print(error.report)
        print_note(f"The new router is worse than the one in {baseline}, so it was not saved. {error}")
        sys.exit(REGRESSION)
    print(f"{report}\nServe it with `kind: router` and `source: {arguments.out.absolute()}`.")
    if arguments.lora:
        print(f"It is also an adapter of {arguments.source}, which `roundhouse adapter push` takes.")


def _check_options(arguments: argparse.Namespace, is_checked: bool) -> None:
    if not arguments.source:
        raise ConfigError("--source is empty. Give it a hub id or a folder.")
    if not arguments.fine_tune and (arguments.epochs or arguments.learning_rate or arguments.layers):
        raise ConfigError("--epochs, --learning-rate and --layers need --fine-tune.")
    if not arguments.test and (arguments.baseline or is_checked):
        raise ConfigError(
            "--baseline, --fail-on-regression and --tolerance need --test FILE. The held-out examples "
            "cannot compare two routers, as the older one may have been trained on them."
        )


def _find_baseline(arguments: argparse.Namespace, is_checked: bool) -> Path | None:
    from app.encoders.router.storage import is_router

    folder: Path = (arguments.baseline or arguments.out).expanduser()
    if is_router(folder):
        return folder
    if arguments.baseline or is_checked:
        raise ConfigError(f"{folder} holds no trained router to compare with. Name one with --baseline.")
    return None
