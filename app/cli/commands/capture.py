"""`roundhouse capture`: exports or deletes the chats that a running server has captured."""

import argparse
from pathlib import Path

from app.cli.arguments import Subcommands, connect
from app.cli.terminal import print_line

_ROUTE = "/v1/chat/completions"


def configure(parser: argparse.ArgumentParser) -> None:
    commands = Subcommands(parser)
    export, clear = commands.add("export", _export), commands.add("clear", _clear)
    for command in (export, clear):
        command.add_argument(
            "name", metavar="NAME", help="a model, an adapter, NAME@VERSION, an alias or a router"
        )
    export.add_argument("out", type=Path, metavar="FILE", help="to write, such as traffic.jsonl")
    export.add_argument(
        "--reviewed", action="store_true", help="only answers that were corrected or rated good"
    )
    clear.add_argument("--keep-reviewed", action="store_true", help="keep those that have feedback")


def run(arguments: argparse.Namespace) -> None:
    """Export or delete captured chats. A team's key reaches only its own, and the admin key all."""
    arguments.subcommand(arguments)


def _export(arguments: argparse.Namespace) -> None:
    """Write chats to a file for `eval` and `train-adapter`, without answers that are bad or cut off."""
    query = {"model": arguments.name} | ({"reviewed": "true"} if arguments.reviewed else {})
    lines = connect(arguments).download(f"{_ROUTE}/export", arguments.out, **query)
    print_line(f"Wrote {lines:,} example{'s' * (lines != 1)} to {arguments.out}.")
    if not lines:
        print_line("Chats are kept if they have `store: true`, or if their model's config has `capture`.")


def _clear(arguments: argparse.Namespace) -> None:
    """Delete captured chats, with their feedback."""
    query = {"model": arguments.name} | ({"reviewed": "false"} if arguments.keep_reviewed else {})
    deleted = connect(arguments).request("DELETE", _ROUTE, params=query)["deleted"]
    print_line(f"Deleted {deleted:,} chat{'s' * (deleted != 1)}.")
