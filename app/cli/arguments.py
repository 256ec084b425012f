"""The arguments and argument types that several commands share."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config",
        nargs="?",
        type=Path,
        metavar="CONFIG",
        help="default: ./serve_config.yaml if there is one, else the config that ships with Roundhouse",
    )


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        default=os.environ.get("ROUNDHOUSE_URL") or "http://127.0.0.1:8000",
        help="of the server; default: ROUNDHOUSE_URL, else http://127.0.0.1:8000",
    )
    parser.epilog = "If the server needs a key, set ROUNDHOUSE_API_KEY."


def between(low: float, high: float, kind: type[float] = float) -> Callable[[str], float]:
    """Return an argparse type for a number from `low` to `high`, inclusive."""

    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low} and {high}")
        return kind(text)

    return number
