"""`roundhouse serve`."""

import argparse

from app.cli import check
from app.cli.environment import local_ray_environment


def configure(parser: argparse.ArgumentParser) -> None:
    check.configure(parser)


def run(arguments: argparse.Namespace) -> None:
    """Check a config, start a local Ray and serve it until interrupted."""
    with local_ray_environment():
        # Ray reads its settings when it is imported.
        from app.cli.config_file import read_config_file
        from app.cli.server import run_server

        run_server(read_config_file(arguments.config))
