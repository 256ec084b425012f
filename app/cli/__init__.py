"""The `roundhouse` command."""

import argparse
import sys
from pathlib import Path

from app.cli.environment import local_ray_environment
from app.errors import RoundhouseError


def main() -> None:
    parser = argparse.ArgumentParser(prog="roundhouse", description="Serve models with Ray Serve.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for run in (serve, check):
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.add_argument(
            "config", nargs="?", type=Path, default="serve_config.yaml", help="default: %(default)s"
        )
        command.set_defaults(run=run)
    arguments = parser.parse_args()
    try:
        arguments.run(arguments.config)
    except RoundhouseError as error:
        sys.exit(error.message)
    except KeyboardInterrupt:
        sys.exit(130)


def serve(config: Path) -> None:
    """Check a config, start a local Ray and serve it until interrupted."""
    with local_ray_environment():
        # Ray reads its settings when it is imported.
        from app.cli.config_file import read_config_file
        from app.cli.server import run_server

        run_server(read_config_file(config))


def check(config: Path) -> None:
    """Validate a config without starting anything."""
    from app.cli.config_file import read_config_file

    models = [name for app in read_config_file(config).models.values() for name in app.owners]
    print(f"{config} is valid. It serves: {', '.join(models)}")
