"""`roundhouse check`."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", nargs="?", type=Path, default="serve_config.yaml", help="default: %(default)s"
    )


def run(arguments: argparse.Namespace) -> None:
    """Validate a config without starting anything."""
    from app.cli.config_file import read_config_file

    file = read_config_file(arguments.config)
    for warning in file.warnings:
        print(warning)
    models = [name for app in file.models.values() for name in app.owners]
    print(f"{arguments.config} is valid. It serves: {', '.join(models)}")
