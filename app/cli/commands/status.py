"""`roundhouse status`: shows the state of a running server."""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from app.cli.arguments import add_json, add_url, connect
from app.cli.terminal import escape_controls, format_table

NOT_READY = 3  # an exit code: 1 means that the server cannot be reached, and 2 is argparse's
_COLUMNS = ["kind", "state", "replicas", "running", "queued", "device", "dtype", "source"]


def configure(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    """Show the models of a running server. Exits with 0 if it is ready, and 3 if it is not."""
    server = connect(arguments)
    status, ready = server.status(), server.is_ready()
    if arguments.json:
        print(json.dumps({"ready": ready} | status, indent=2))
    else:
        print(format_table([["NAME", *map(str.upper, _COLUMNS)], *_rows(status)]), end="\n\n")
        for line in _warnings(status):
            print(escape_controls(line))
        print(f"{server.url} is {'ready' if ready else 'not ready'}.")
    if not ready:
        sys.exit(NOT_READY)


def _rows(status: dict[str, Any]) -> Iterator[list[str]]:
    for name, model in status["models"].items():
        yield _row(name, model)
        for key, adapter in model.get("adapter_states", {}).items():
            yield _row(f"  {key}", adapter | {"kind": "adapter"})
    for name, targets in status.get("aliases", {}).items():
        weights = ", ".join(f"{target}: {weight:g}" for target, weight in targets.items())
        yield _row(name, {"kind": "alias", "source": weights})


def _row(name: str, fields: dict[str, Any]) -> list[str]:
    return [name, *("-" if fields.get(column) is None else str(fields[column]) for column in _COLUMNS)]


def _warnings(status: dict[str, Any]) -> Iterator[str]:
    for name, model in status["models"].items():
        notes = [(name, text) for text in [model.get("load_error"), *(model.get("warnings") or [])]]
        notes += [(name, "A trainer has paused it, so generations wait.")] if model.get("paused") else []
        notes += [(key, adapter["note"]) for key, adapter in model.get("adapter_states", {}).items()]
        yield from (f"{subject}: {text}" for subject, text in notes if text)
    yield from status.get("warnings", [])
