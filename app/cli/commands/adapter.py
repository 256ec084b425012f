"""`roundhouse adapter`: pushes adapters to a running server, and manages their versions."""

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from app.cli import versions
from app.cli.arguments import Subcommands, between, connect
from app.cli.terminal import print_line, print_warning

if TYPE_CHECKING:
    from app.cli.connection import Connection


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(kind="adapter", settings=_settings)
    push = versions.configure(commands := Subcommands(parser))
    push.add_argument("--base-model", metavar="NAME", help="the generator, if the server has several")
    push.add_argument("--system-prompt", metavar="TEXT", help="default: that of the current version")
    push.add_argument("--max-concurrent-requests", type=between(1, 10**6, int), metavar="N")
    commands.add("remove", _remove).add_argument("name", metavar="NAME")


def run(arguments: argparse.Namespace) -> None:
    """Push, list, promote, roll back, prune or remove a running server's adapters."""
    arguments.subcommand(arguments)


def _remove(arguments: argparse.Namespace) -> None:
    """Remove an adapter, and delete all its pushed versions."""
    reply = connect(arguments).request("DELETE", f"/v1/adapters/{quote(arguments.name, safe='')}")
    print_line(f"Removed {arguments.name}.")
    print_warning(reply)


def _settings(
    arguments: argparse.Namespace, server: "Connection", files: dict[str, Path], entries: list[dict[str, Any]]
) -> dict[str, Any]:
    """The query parameters of a push that only an adapter has."""
    settings = {
        key: getattr(arguments, key) for key in ("base_model", "system_prompt", "max_concurrent_requests")
    }
    if not (arguments.base_model or any(entry["name"] == arguments.name for entry in entries)):
        settings["base_model"] = _trained_on(server, files)
    return {key: value for key, value in settings.items() if value is not None}


def _trained_on(server: "Connection", files: dict[str, Path]) -> str | None:
    """The one generator whose source has the name that the adapter's config gives for its base."""
    with suppress(KeyError, OSError, TypeError, ValueError):
        base = Path(json.loads(files["adapter_config.json"].read_bytes())["base_model_name_or_path"]).name
        generators = {
            name: model for name, model in server.status()["models"].items() if model["kind"] == "generator"
        }
        [name] = [name for name, model in generators.items() if Path(model["source"]).name == base]
        return str(name)
    return None
