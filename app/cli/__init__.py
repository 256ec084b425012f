"""The `roundhouse` command. Its subcommands are in `commands/`, and the other modules support them."""

from app.cli.entrypoint import main

__all__ = ["main"]
