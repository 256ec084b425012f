"""The arguments and argument types that several commands share."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from app.cli.connection import Connection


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
    parser.epilog = "If the server needs a key, set ROUNDHOUSE_API_KEY. Changes need ROUNDHOUSE_ADMIN_KEY."


def add_columns(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt-column", metavar="NAME", help="default: prompt, question, messages or another usual name")
    add("--expected-column", metavar="NAME", help="default: expected, output, answer or another usual name")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print all that the server says")


def connect(arguments: argparse.Namespace) -> "Connection":
    """Return a client of the server at `--url`. The import is late, to keep `--help` fast."""
    from app.cli.connection import Connection

    return Connection(arguments.url)


class Subcommands:
    """The subcommands of one command, each of which calls a server."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._parsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(self, name: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        """Add a subcommand, whose help is the docstring of `run`."""
        parser = self._parsers.add_parser(name, help=run.__doc__, description=run.__doc__)
        add_url(parser)
        parser.set_defaults(subcommand=run)
        return parser


def absolute_path(text: str | Path) -> Path:
    """An argparse type for a path, which may begin with a `~` that no shell has expanded."""
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111  (Path.expanduser can raise)


def between(low: float, high: float, kind: type[float] = float) -> Callable[[str], float]:
    """Return an argparse type for a number from `low` to `high`, inclusive."""

    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low} and {high}")
        return kind(text)

    return number
