"""`roundhouse check`: validates a config."""

import argparse

from app.cli.arguments import add_config


def configure(parser: argparse.ArgumentParser) -> None:
    add_config(parser)


def run(arguments: argparse.Namespace) -> None:
    """Validate a config without starting anything."""
    from app.cli.config_file import read_config_file

    file = read_config_file(arguments.config)
    for warning in file.warnings:
        print(warning)
    models = [name for app in file.models.values() for name in app.owners]
    print(f"{file.title} is valid. It serves: {', '.join(models)}")
