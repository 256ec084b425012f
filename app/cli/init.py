"""`roundhouse init`."""

import argparse
import shlex
from pathlib import Path

from app import defaults
from app.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", nargs="?", default=".", metavar="PATH", help="a new file, or a folder for serve_config.yaml"
    )


def run(arguments: argparse.Namespace) -> None:
    """Write a commented config to start from."""
    path, usual = Path(arguments.path).expanduser(), Path(defaults.CONFIG.name)
    try:
        if path.is_dir() or arguments.path.endswith("/"):
            path /= usual
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        with path.open("xb") as file:
            file.write(defaults.STARTER.read_bytes())
    except FileExistsError:
        raise ConfigError(f"{path} exists already, and is unchanged. Give another path.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Give another path.") from None
    command = "roundhouse serve" if path == usual else f"roundhouse serve {shlex.quote(str(path))}"
    print(f"Wrote {path}. Edit it, then run `{command}`.")
