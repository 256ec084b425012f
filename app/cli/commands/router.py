"""`roundhouse router`: pushes trained routers to a running server, and exports their labelled decisions."""

import argparse
from pathlib import Path

from app.cli import versions
from app.cli.arguments import Subcommands, connect
from app.cli.terminal import print_line


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(kind="router")
    versions.configure(commands := Subcommands(parser))
    export = commands.add("export", _export)
    export.add_argument("name", metavar="NAME")
    export.add_argument("out", type=Path, metavar="FILE", help="to write, such as feedback.jsonl")


def run(arguments: argparse.Namespace) -> None:
    """Push, list, promote, roll back or prune a running server's routers, or export their feedback."""
    arguments.subcommand(arguments)


def _export(arguments: argparse.Namespace) -> None:
    """Write the decisions that have been labelled to a file of examples for `train-router`."""
    lines = connect(arguments).download("/v1/decisions/export", arguments.out, router=arguments.name)
    print_line(f"Wrote {lines:,} example{'s' * (lines != 1)} to {arguments.out}.")
