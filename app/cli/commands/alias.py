"""`roundhouse alias`: splits one name's requests among models, as for a canary."""

import argparse
import json
import math
from typing import Any
from urllib.parse import quote

from app.cli.arguments import Subcommands, add_json, connect
from app.cli.terminal import format_table, print_line, print_warning


def configure(parser: argparse.ArgumentParser) -> None:
    commands = Subcommands(parser)
    setting = commands.add("set", _set)
    setting.add_argument("name", metavar="NAME")
    setting.add_argument(
        "targets", nargs="+", type=_parse_target, metavar="TARGET=WEIGHT", help="such as sql@1=90 sql@2=10"
    )
    setting.add_argument(
        "--mix-vector-spaces", action="store_true", help="allow embedders whose vectors cannot be compared"
    )
    add_json(commands.add("list", _list))
    commands.add("remove", _remove).add_argument("name", metavar="NAME")


def run(arguments: argparse.Namespace) -> None:
    """Set, list or remove a running server's aliases."""
    arguments.subcommand(arguments)


def _set(arguments: argparse.Namespace) -> None:
    """Add an alias, or change how it splits its requests."""
    targets: dict[str, float] = {}
    for name, weight in (each for group in arguments.targets for each in group):
        targets[name] = targets.get(name, 0) + weight
    body = {"targets": targets, "mix_vector_spaces": arguments.mix_vector_spaces}
    reply = connect(arguments).request("PUT", _path(arguments), json=body)
    shares = (f"{100 * weight / sum(targets.values()):.3g}% to {name}" for name, weight in targets.items())
    print_line(f"{arguments.name} sends {', '.join(shares)}.")
    print_warning(reply)


def _list(arguments: argparse.Namespace) -> None:
    """Show each target's share, and its requests, errors and latency since the split last changed."""
    aliases = connect(arguments).request("GET", "/v1/aliases")["data"]
    rows = [_row(alias["name"], target) for alias in aliases for target in alias["targets"]]
    header = ["ALIAS", "TARGET", "SHARE", "REQUESTS", "ERRORS", "MEAN", "P95"]
    print(json.dumps(aliases, indent=2) if arguments.json else format_table([header, *rows]))


def _remove(arguments: argparse.Namespace) -> None:
    """Remove an alias."""
    reply = connect(arguments).request("DELETE", _path(arguments))
    print_line(f"Removed {arguments.name}.")
    print_warning(reply)


def _path(arguments: argparse.Namespace) -> str:
    return f"/v1/aliases/{quote(arguments.name, safe='')}"


def _row(alias: str, target: dict[str, Any]) -> list[str]:
    seconds = [
        "-" if target[key] is None else f"{target[key]:.2f} s" for key in ("mean_seconds", "p95_seconds")
    ]
    counts = [f"{target[key]:,}" for key in ("requests", "errors")]
    return [alias, target["model"], f"{100 * target['share']:.3g}%", *counts, *seconds]


def _parse_target(text: str) -> list[tuple[str, float]]:
    """Parse one argument, which may hold several targets with commas between them."""
    try:
        pairs = [part.partition("=") for part in text.split(",") if part]
        targets = [
            (name, float(weight.removesuffix("%")) if equals else 1.0) for name, equals, weight in pairs
        ]
        if all(name and 0 <= weight < math.inf for name, weight in targets):
            return targets
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"write TARGET=WEIGHT, such as sql@2=10, not '{text}'")
