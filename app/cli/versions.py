"""The subcommands that `roundhouse adapter` and `roundhouse router` share."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from app.cli.arguments import Subcommands, add_json, between, connect
from app.cli.terminal import format_table, format_time, print_line, print_warning
from app.errors import ModelNotFound

if TYPE_CHECKING:
    from app.cli.connection import Connection

_version = between(0, 10**9, int)


def configure(commands: Subcommands) -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    """Add the shared subcommands, and return the parsers of `push` and `promote`."""
    pushing = commands.add("push", push)
    pushing.add_argument("name", metavar="NAME")
    pushing.add_argument("source", type=Path, metavar="FOLDER", help="or a zip, tar or GGUF file")
    pushing.add_argument(
        "--no-promote", action="store_true", help="store it, and leave the current version as it is"
    )
    listing = commands.add("list", list_versions)
    listing.add_argument("name", nargs="?", metavar="NAME")
    add_json(listing)
    promoting = commands.add("promote", promote)
    promoting.set_defaults(ignore_base_mismatch=False)
    for parser, nargs in ((promoting, None), (commands.add("rollback", rollback), "?")):
        parser.add_argument("name", metavar="NAME")
        parser.add_argument("version", nargs=nargs, type=_version, metavar="VERSION")
        parser.add_argument(
            "--move-aliases", action="store_true", help="also in the aliases that name the replaced version"
        )
    pruning = commands.add("prune", prune)
    pruning.add_argument("name", metavar="NAME")
    pruning.add_argument("versions", nargs="*", type=_version, metavar="VERSION")
    pruning.add_argument("--keep", type=_version, default=3, help="how many of the newest stay; default: 3")
    return pushing, promoting


def push(arguments: argparse.Namespace) -> None:
    """Upload a new version. It becomes the current one once a replica has loaded it."""
    from app.cli.uploading import model_files, upload

    files, server = model_files(arguments.kind, arguments.source), connect(arguments)
    entries = _entries(server, arguments)  # so that a wrong key is found before the upload
    query = {"promote": not arguments.no_promote}
    if arguments.kind == "adapter":
        query |= arguments.settings(arguments, server, files, entries)
    entry = upload(server, "PUT", _path(arguments), "files", files, params=query)
    [pushed] = [each for each in entry["versions"] if each["version"] == entry["version"]]
    print_line(
        f"Pushed version {entry['version']} of {entry['name']}, with the fingerprint {pushed['fingerprint']}."
    )
    _print_current(entry)


def list_versions(arguments: argparse.Namespace) -> None:
    """List the versions. Version 0 is the original, from the config or the server's disk."""
    entries = [
        each for each in _entries(connect(arguments), arguments) if arguments.name in (None, each["name"])
    ]
    if arguments.name and not entries:
        raise ModelNotFound(f"There is no {arguments.kind} '{arguments.name}'.")
    if arguments.json:
        print(json.dumps(entries, indent=2))
        return
    rows = [_row(entry, version) for entry in entries for version in entry["versions"]]
    print(format_table([["NAME", "VERSION", "STATE", "PUSHED", "SIZE", "FINGERPRINT", "USED BY"], *rows]))


def promote(arguments: argparse.Namespace) -> None:
    """Make a version the current one."""
    body = {key: getattr(arguments, key) for key in ("version", "move_aliases", "ignore_base_mismatch")}
    _print_current(connect(arguments).request("POST", f"{_path(arguments)}/promote", json=body))


def rollback(arguments: argparse.Namespace) -> None:
    """Go back to the version that was current before, or to the one that is named."""
    body = {"version": arguments.version, "move_aliases": arguments.move_aliases}
    _print_current(connect(arguments).request("POST", f"{_path(arguments)}/rollback", json=body))


def prune(arguments: argparse.Namespace) -> None:
    """Delete the named versions, or else the old ones that are neither in use nor a rollback's target."""
    body = {"keep": arguments.keep, "versions": arguments.versions or None}
    entry = connect(arguments).request("POST", f"{_path(arguments)}/prune", json=body)
    print_line(f"Deleted versions of {entry['name']}: {', '.join(map(str, entry['pruned'])) or 'none'}.")


def _path(arguments: argparse.Namespace) -> str:
    return f"/v1/{arguments.kind}s/{quote(arguments.name, safe='')}"


def _entries(server: "Connection", arguments: argparse.Namespace) -> list[dict[str, Any]]:
    return list(server.request("GET", f"/v1/{arguments.kind}s")["data"])


def _print_current(entry: dict[str, Any]) -> None:
    name, current = entry["name"], entry["current"]
    print_line(f"{name} has no current version." if current is None else f"{name} serves version {current}.")
    print_warning(entry)


def _row(entry: dict[str, Any], version: dict[str, Any]) -> list[str]:
    state = {entry["previous"]: "previous", entry["current"]: "current"}.get(version["version"], "-")
    size = "-" if version["bytes"] is None else f"{version['bytes'] / 2**20:.1f} MiB"
    pushed = format_time(version["created"])
    users = ", ".join(f"{each['kind']} {each['name']}" for each in version["used_by"]) or "-"
    return [entry["name"], str(version["version"]), state, pushed, size, version["fingerprint"] or "-", users]
