"""`roundhouse apply`: makes a running server match a config file."""

import argparse
from pathlib import Path

from app.cli.arguments import add_url, connect
from app.cli.terminal import print_line

_SIGNS = {"add": "+", "reload": "~", "update": "~", "remove": "-"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="its paths are those on the server")
    add_url(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the difference, and change nothing")
    parser.add_argument("--prune", action="store_true", help="also remove aliases that are not in the file")
    parser.add_argument("--application", metavar="NAME", help="default: the one at the path of --url")


def run(arguments: argparse.Namespace) -> None:
    """Add, change and remove a running server's models to match a config. The others keep serving."""
    from app.cli.applying.application import read_application
    from app.cli.applying.plan import Plan
    from app.cli.applying.steps import run_steps

    server = connect(arguments)
    plan = Plan(
        server, read_application(arguments.config, server.url, arguments.application), arguments.prune
    )
    for step in plan.steps:
        print_line("\n    ".join([f"{_SIGNS[step.verb]} {step}", *step.details]))
    for note in plan.notes:
        print_line(note)
    if not plan.steps:
        print_line(f"There is no model or alias to change on {server.url}.")
    elif arguments.dry_run:
        print_line("This was a dry run, so nothing was changed.")
    else:
        print()
        run_steps(server, plan.steps)
        print_line(f"Applied {arguments.config} to {server.url}.")
