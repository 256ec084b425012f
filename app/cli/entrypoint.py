"""Parses the command line, runs a subcommand, and turns its errors into exit codes."""

import argparse
import io
import os
import sys
from importlib.metadata import version

from app.cli.commands import (
    adapter,
    alias,
    apply,
    backup,
    batch,
    capture,
    chat,
    check,
    eval,
    init,
    key,
    pull,
    restore,
    router,
    serve,
    status,
    train_adapter,
    train_router,
    train_steering,
    usage,
    write_checkpoint,
)
from app.cli.terminal import escape_controls
from app.errors import RoundhouseError

_COMMANDS = (
    *(serve, init, check, pull, apply, status, chat),
    *(adapter, router, alias, eval, capture, batch, key, usage),
    *(backup, restore),
    *(train_adapter, train_router, train_steering, write_checkpoint),
)


def main() -> None:
    """Run the `roundhouse` command."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # the terminal may be unable to encode an answer
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    arguments = _build_parser().parse_args()
    try:
        arguments.run(arguments)
    except RoundhouseError as error:
        sys.exit(escape_controls(error.message))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as under `| head`; without this, Python's flush at exit would fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="roundhouse", description="Serve models with Ray Serve.")
    parser.add_argument("--version", action="version", version=f"roundhouse {version('roundhouse-serve')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        command = commands.add_parser(name, help=module.run.__doc__, description=module.run.__doc__)
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser
