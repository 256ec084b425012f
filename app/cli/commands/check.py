"""`roundhouse check`: validates a config, and estimates the memory of its models."""

import argparse

from app.cli.arguments import add_config


def configure(parser: argparse.ArgumentParser) -> None:
    add_config(parser)


def run(arguments: argparse.Namespace) -> None:
    """Validate a config and estimate its models' memory, without starting or downloading anything."""
    from app.cli.config_file import read_config_file
    from app.cli.estimates import print_estimates

    file = read_config_file(arguments.config)
    print_estimates(file)
    for warning in file.warnings:
        print(warning)
    models = [name for app in file.models.values() for name in app.owners]
    print(f"{file.title} is valid. It serves: {', '.join(models)}")
