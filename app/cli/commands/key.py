"""`roundhouse key`: creates, lists and revokes teams' API keys."""

import argparse
import json
from typing import Any
from urllib.parse import quote

from app.cli.arguments import Subcommands, add_json, between, connect
from app.cli.terminal import format_table, format_time, print_line, print_note, print_warning

_LIMITS = ("requests_per_minute", "tokens_per_minute")


def configure(parser: argparse.ArgumentParser) -> None:
    commands = Subcommands(parser)
    create = commands.add("create", _create)
    create.add_argument("name", metavar="NAME")
    create.add_argument("--models", nargs="+", action="extend", metavar="MODEL", help="default: all")
    for flag, short in (("--requests-per-minute", "--rpm"), ("--tokens-per-minute", "--tpm")):
        create.add_argument(flag, short, type=between(1, 10**12, int), metavar="N", help="default: no limit")
    add_json(commands.add("list", _list))
    revoke = commands.add("revoke", _revoke)
    revoke.add_argument("name", metavar="NAME")
    revoke.add_argument("--purge", action="store_true", help="also remove it from the list")


def run(arguments: argparse.Namespace) -> None:
    """Create, list or revoke a running server's API keys."""
    arguments.subcommand(arguments)


def _create(arguments: argparse.Namespace) -> None:
    """Create a key, and print it alone on standard output. From then on, every request needs a key."""
    models = arguments.models and [
        name for names in arguments.models for name in names.replace(",", " ").split()
    ]
    body = {"name": arguments.name, "models": models} | {key: getattr(arguments, key) for key in _LIMITS}
    reply = connect(arguments).request("POST", "/v1/keys", json=body)
    print_note(f"This is the key '{arguments.name}'. It cannot be shown again.")
    print_line(reply["key"])
    print_warning(reply)


def _list(arguments: argparse.Namespace) -> None:
    """List the keys and their limits."""
    keys = connect(arguments).request("GET", "/v1/keys")["data"]
    header = ["NAME", "KEY", "MODELS", "REQUESTS/MIN", "TOKENS/MIN", "CREATED", "REVOKED"]
    print(json.dumps(keys, indent=2) if arguments.json else format_table([header, *map(_row, keys)]))


def _revoke(arguments: argparse.Namespace) -> None:
    """Revoke a key. Its open requests and its batches end too."""
    path = f"/v1/keys/{quote(arguments.name, safe='')}"
    reply = connect(arguments).request("DELETE", path, params={"purge": arguments.purge})
    print_line(f"Revoked {arguments.name}.")
    print_warning(reply)


def _row(key: dict[str, Any]) -> list[str]:
    models = "all" if key["models"] is None else ", ".join(key["models"]) or "none"
    limits = [f"{key[limit]:,}" if key[limit] else "-" for limit in _LIMITS]
    return [
        key["name"],
        f"...{key['hint']}",
        models,
        *limits,
        *map(format_time, (key["created"], key["revoked"])),
    ]
