"""`roundhouse init`: writes a starter config."""

import argparse
import shlex
from pathlib import Path

from app import defaults
from app.errors import ConfigError

_STARTER = Path(defaults.__file__).with_name("starter.yaml")
_DEFAULT_PATH = Path("serve_config.yaml")  # what the other commands read if they are given no config


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", nargs="?", default=".", metavar="PATH", help="a new file, or a folder for serve_config.yaml"
    )


def run(arguments: argparse.Namespace) -> None:
    """Write a commented config to start from."""
    path = Path(arguments.path).expanduser()
    try:
        if path.is_dir() or arguments.path.endswith("/"):
            path /= _DEFAULT_PATH
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        with path.open("xb") as file:
            file.write(_STARTER.read_bytes())
    except FileExistsError:
        raise ConfigError(f"{path} exists already, and is unchanged. Give another path.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Give another path.") from None
    command = "roundhouse serve" if path == _DEFAULT_PATH else f"roundhouse serve {shlex.quote(str(path))}"
    print(f"Wrote {path}. Edit it, then run `{command}`.")
