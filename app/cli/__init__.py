"""The `roundhouse` command. Each subcommand is a module with `configure` and `run`."""

import argparse
import sys

from app.cli import check, serve, train_router, write_checkpoint
from app.errors import RoundhouseError

_COMMANDS = (serve, check, train_router, write_checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(prog="roundhouse", description="Serve models with Ray Serve.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        command = commands.add_parser(name, help=module.run.__doc__, description=module.run.__doc__)
        module.configure(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args()
    try:
        arguments.run(arguments)
    except RoundhouseError as error:
        sys.exit(error.message)
    except KeyboardInterrupt:
        sys.exit(130)
